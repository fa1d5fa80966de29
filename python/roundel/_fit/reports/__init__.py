"""What a fit shows of its progress."""
