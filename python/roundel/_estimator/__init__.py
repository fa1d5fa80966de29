"""Estimators: one fit procedure and one transform, with a subpackage for each framework."""
