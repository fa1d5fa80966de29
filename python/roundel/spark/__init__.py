"""Training on Spark, in a barrier stage."""

from typing import TYPE_CHECKING

from roundel._lazy import lazy_exports

if TYPE_CHECKING:
    from roundel._engines.spark.api import run, run_elastic, run_on_dataframe

__all__ = ["run", "run_elastic", "run_on_dataframe"]

# Lazy, so that the stores can be used without pyspark.
__getattr__, __dir__ = lazy_exports(__name__, dict.fromkeys(__all__, "roundel._engines.spark.api"))
