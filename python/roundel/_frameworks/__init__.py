"""Gradients, updates and saved formats, with a package for each framework."""
