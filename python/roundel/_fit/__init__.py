"""The one fit procedure and the one transform, for any framework on any engine."""
