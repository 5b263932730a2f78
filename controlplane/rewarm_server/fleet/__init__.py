"""A namespace's fleet in memory: its records as values, and the indexes over them."""
