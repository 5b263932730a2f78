"""FleetService: coverage, plans, baselines, blocks and the history of events."""
