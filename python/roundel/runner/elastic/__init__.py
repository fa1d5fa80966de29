"""What the launcher of an elastic job can be given."""
