"""The CUDA back end. Importing any of its modules needs numba-cuda."""
