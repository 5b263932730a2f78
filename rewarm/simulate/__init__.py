"""Simulators that use the real API, for demos and benchmarks."""
