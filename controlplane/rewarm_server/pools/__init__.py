"""PoolService: settings of pools, and clearing them of ghosts."""
