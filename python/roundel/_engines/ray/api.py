"""The public function of roundel.ray."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from roundel._engines.ray.engine import ENGINE
from roundel._engines.ray.options import RayBackend
from roundel._job.engine import Workers, engine_name
from roundel._job.run import run_job
from roundel._job.task import ShardOptions

if TYPE_CHECKING:
    from ray.data import Dataset

T = TypeVar("T")


def run_on_dataframe(
    fn: Callable[..., T],
    df: "Dataset",
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    columns: Sequence[str] | None = None,
    balance: bool = True,
    memory_limit: int | str | None = None,
    **options: Any,
) -> list[T]:
    """As `roundel.run_on_dataframe`, for a Ray Dataset, with any further `options` of `RayBackend`.

    With `balance=False`, each block goes whole to one rank.
    """
    if engine_name(df) != "ray":
        raise TypeError(f"df must be a Ray Dataset, not {type(df).__name__}; see roundel.run_on_dataframe")
    source = ENGINE.open(df, RayBackend(num_proc, **options))
    return run_job(fn, source, Workers(), ShardOptions(columns, bool(balance), memory_limit), args, kwargs)
