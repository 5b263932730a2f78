"""The labels that Rewarm's own programs put on workers."""

# The CPU model is a label and not a runtime attribute, since gVisor's restore ignores it.
CPU_MODEL = "rewarm/cpu-model"
SIMULATED = "rewarm/simulated"
