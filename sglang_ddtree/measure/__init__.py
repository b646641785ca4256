"""The timers, peers and load generator that the commands share with the benchmarks."""
