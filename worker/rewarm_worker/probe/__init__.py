"""What this host is, and which runtimes it can offer."""
