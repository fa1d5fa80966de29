"""What the Spark estimators share: stores and backends."""
