"""fastbp beside JAX, PyTorch, scikit-learn, NumPy and ONNX Runtime."""
