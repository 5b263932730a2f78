"""MachineService: what each machine's agent reports."""
