"""Export and import of the store."""
