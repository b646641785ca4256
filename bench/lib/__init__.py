"""The parts of the benchmark scripts."""
