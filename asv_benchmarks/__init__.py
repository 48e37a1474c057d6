"""Benchmarks: `benchmarks` tracks fastbp over commits, and `compare` sets it beside its peers."""
