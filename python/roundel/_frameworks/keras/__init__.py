"""The estimator for Keras models. Nothing is imported here, since a worker must first choose the backend."""
