"""Background loops. Most act only on the namespace's leader."""
