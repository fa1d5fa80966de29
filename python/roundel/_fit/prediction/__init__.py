"""Fitted models, and their predictions."""
