"""Dask, whose workers each start ranks beside their partitions."""
