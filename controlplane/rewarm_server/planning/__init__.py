"""Fleet-wide views and controls: coverage, change plans, CPU baselines, blocks and events."""
