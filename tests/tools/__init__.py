"""The command, the benchmark scripts and the docs."""
