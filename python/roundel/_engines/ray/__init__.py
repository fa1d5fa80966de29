"""Ray, where the ranks are actors."""
