"""A worker's life, and the driver's supervision of it, on any engine."""
