"""Finds restore candidates, explains why other workers are rejected, and makes reservations."""
