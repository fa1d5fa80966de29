"""The group and its collectives, for any array library."""
