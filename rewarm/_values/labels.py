"""The labels that Rewarm's own programs put on workers."""

# gVisor's restore does not depend on the CPU's model, so that is no attribute of its runtime.
CPU_MODEL = "rewarm/cpu-model"
SIMULATED = "rewarm/simulated"
