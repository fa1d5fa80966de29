"""The steps of `preprocess` that learn from the training rows."""
