"""Checks and times the verify kernel beside its peers, for the doctor and the benchmarks."""
