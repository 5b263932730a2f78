"""Stand-ins that drive the real API, for trials and benchmarks."""
