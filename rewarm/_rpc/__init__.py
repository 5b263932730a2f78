"""What gRPC servers and clients share: statuses, request ids and failed calls."""
