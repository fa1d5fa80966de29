"""Settings of Spark that matter to `run_elastic`, each as a name and a value."""

__all__ = [
    "SPARK_CONF_ALWAYS_RESTART_FAILED_TASK",
    "SPARK_CONF_BLACKLIST_DISABLED",
    "SPARK_CONF_BLACKLIST_ENABLED",
]

SPARK_CONF_ALWAYS_RESTART_FAILED_TASK = ("spark.task.maxFailures", str(2**31 - 2))
"""Start a failed worker's task again, however often it fails."""

SPARK_CONF_BLACKLIST_DISABLED = ("spark.excludeOnFailure.enabled", "false")
"""Go on using executors and nodes on which tasks have failed."""

SPARK_CONF_BLACKLIST_ENABLED = ("spark.excludeOnFailure.enabled", "true")
"""Let Spark keep tasks off those."""
