"""Optimisers that need more than a gradient. Each is one kernel, which makes one update from a job's batch."""
