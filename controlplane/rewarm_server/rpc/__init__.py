"""What happens once for every gRPC call: shedding, auth, validation and audit."""
