"""Real servers on loopback, and loads and faults on them, for the tests and the benchmarks."""
