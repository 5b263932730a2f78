"""What each machine's agent reports."""
