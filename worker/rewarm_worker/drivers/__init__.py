"""The drivers. Each runs one class of sandbox, behind the interface in `rewarm_worker.driver`."""
