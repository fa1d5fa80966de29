"""Vineyard, whose chunks the ranks map from shared memory."""
