"""StoreService: export and import."""
