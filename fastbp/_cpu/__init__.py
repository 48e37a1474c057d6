"""The CPU kernels. From the top: calls and epochs, batches, blocks, layers, matrix products, vectors."""
