"""The asv suite. `cases` and `workloads` are shared with the side-by-side comparison."""
