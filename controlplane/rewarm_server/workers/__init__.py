"""WorkerService: registration, identity, reports, liveness and drains."""
