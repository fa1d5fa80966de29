"""The estimator for PyTorch modules."""
