"""Opens each tenant's namespace, runs its controllers, and recovers its lost records."""
