"""The data path: from any table to balanced shards, and from those to batches. It imports no engine."""
