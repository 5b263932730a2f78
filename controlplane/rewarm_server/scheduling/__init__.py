"""Restore candidates, the reasons against other workers, and reservations."""
