"""Sandbox records and specs, the placement of launches, and which launch owns an id."""
