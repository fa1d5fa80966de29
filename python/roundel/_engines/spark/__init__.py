"""Spark, where the ranks are the tasks of a barrier stage."""
