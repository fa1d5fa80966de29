"""Subsets of the ranks."""

from roundel._runtime.process_sets import ProcessSet, global_process_set
from roundel._runtime.registration import add_process_set, remove_process_set

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
