"""Pool settings, and the search for stale registrations."""
