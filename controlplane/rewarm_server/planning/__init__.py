"""Coverage, plans, CPU baselines, runtime blocks and events."""
