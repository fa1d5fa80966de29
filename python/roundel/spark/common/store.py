"""Stores, which hold an estimator's checkpoints. This module does not need pyspark."""

from roundel._fit.stores.store import DBFSLocalStore, FilesystemStore, HDFSStore, LocalStore, Store

__all__ = ["DBFSLocalStore", "FilesystemStore", "HDFSStore", "LocalStore", "Store"]
