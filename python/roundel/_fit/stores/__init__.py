"""Stores, and the files that a fit reads and writes there."""
