"""Benchmarks. Run them from the root of a checkout."""
