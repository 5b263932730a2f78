"""SchedulerService: candidates, the reasons against the others, and reservations."""
