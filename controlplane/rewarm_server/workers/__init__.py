"""Worker records: registration, liveness and drains."""
