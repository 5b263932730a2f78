"""Durable state: one narrow interface, two backends, and a mirror in memory."""
