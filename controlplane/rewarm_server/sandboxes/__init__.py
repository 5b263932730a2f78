"""Sandbox records: where a launch goes, and which launch owns an id."""
