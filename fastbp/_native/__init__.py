"""What Numba needs to compile the kernels: records, pointers, vector IR, a disk cache. Knows no networks."""
