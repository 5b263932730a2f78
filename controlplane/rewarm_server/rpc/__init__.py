"""The steps that every gRPC call goes through: load shedding, auth, validation and audit."""
