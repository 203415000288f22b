"""Measures redis-saver against its targets and beside other savers: `python -m benchmarks`."""
