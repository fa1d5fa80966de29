"""Subsets of the ranks."""

from roundel._comm.process_sets import ProcessSet, global_process_set
from roundel._comm.registration import add_process_set, remove_process_set

__all__ = ["ProcessSet", "add_process_set", "global_process_set", "remove_process_set"]
