"""Collectives on GPU tensors. The core orders them; NCCL, or pinned host memory, moves the data."""
