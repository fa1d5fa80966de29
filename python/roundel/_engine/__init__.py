"""Placing workers and watching over them: what all engines share, and the engine for plain processes."""
