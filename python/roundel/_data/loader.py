"""Epochs of batches."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from roundel._core import data as core
from roundel._data.casts import dtype_name, is_integer
from roundel._data.contents import Contents
from roundel._data.destinations import ADOPTING, Adopter, Destination, array_maker, check_format
from roundel._data.layout import Output, Planner, Request
from roundel._data.schema import Columns
from roundel._data.transforms import BatchTransform, RowTransform, Transforms

_STATE_VERSION = 1


def _integer(name: str, value: Any, lowest: int | None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if lowest is not None and value < lowest:
        raise ValueError(f"{name} must be at least {lowest}, not {value}")
    return operator.index(value)


def _by_output(name: str, value: Mapping[str, Any] | None) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict by output name, not {value!r}")
    return {str(key): item for key, item in (value or {}).items() if item is not None}


@dataclass
class _Pass:
    """One iterator's place."""

    epoch: int
    progress: core.Progress
    has_begun: bool = False


class Loader:
    """A shard's batches. `len(loader)` is the steps in an epoch, and each `iter(loader)` starts the next."""

    def __init__(
        self,
        contents: Contents,
        batch_size: int,
        *,
        columns: Columns = None,
        dtypes: Mapping[str, Any] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        fill_null: Any = None,
        format: str = "torch",
        pad: Mapping[str, float] | None = None,
        transform: BatchTransform | None = None,
        row_transform: RowTransform | None = None,
        device: Any = None,
        shapes: Mapping[str, Sequence[int]] | None = None,
        cast_hint: str | None = None,
        strings: bool = False,
    ) -> None:
        self._counts = contents.counts
        self._rank = contents.peers.rank
        self._limit = contents.limit
        batch_size = _integer("batch_size", batch_size, 1)
        self._batching = (min(batch_size, max(self._counts) + 1), contents.balanced, bool(drop_last))
        self._plan = core.BatchPlan(self._counts, self._rank, *self._batching)
        if self._plan.steps == 0:
            raise ValueError(
                f"drop_last leaves zero steps: the smallest shard has {min(self._counts)} rows "
                f"and batch_size is {batch_size}"
            )
        seed = None if seed is None else _integer("seed", seed, None) % 2**64
        self._seed = None if not shuffle else contents.draw_seed() if seed is None else seed

        dtypes = {name: dtype_name(dtype) for name, dtype in _by_output("dtypes", dtypes).items()}
        check_format(format, list(dtypes.values()))
        self._destination: Any = None if device is None else Destination(device, format)
        adopter = Adopter(format) if format in ADOPTING else None
        request = Request(
            columns,
            dtypes,
            _by_output("shapes", shapes),
            _by_output("pad", pad),
            fill_null,
            cast_hint,
            strings,
        )
        is_transformed = transform is not None or row_transform is not None
        before = request
        if is_transformed:
            # Dtypes and shapes are taken afterwards, and so is padding if rows are transformed.
            coded = [name for name, dtype in dtypes.items() if is_integer(dtype)]
            padding = {} if row_transform else request.pad
            before = replace(request, dtypes={}, shapes={}, pad=padding, strings=True, coded=coded)
        outputs = Planner(contents.schema, contents.profiles, sum(self._counts), before).outputs()
        if adopter and not is_transformed:
            outputs = _as_held(outputs, adopter, contents, before)
        self._transforms = None
        if is_transformed:
            self._transforms = Transforms(
                row_transform, transform, request, format, outputs, contents.any_row
            )

        pinned = self._destination is not None and self._destination.is_gpu and not is_transformed
        self._maker = array_maker("numpy" if row_transform else format, pinned)
        self._destination = adopter or self._destination
        self._entries = [output.entry() for output in outputs]
        self._rows = contents.packed(outputs)
        self._next = (0, 0)  # The epoch and the step at which the next iterator starts.
        self._latest: _Pass | None = None

    def __len__(self) -> int:
        """The steps in an epoch, which is the same on every rank."""
        return self._plan.steps

    def __iter__(self) -> Iterator[Any]:
        epoch, step = self._next
        self._next, self._latest = (epoch + 1, 0), _Pass(epoch, core.Progress(step))
        # Nothing is shuffled until a batch is asked for, and no Python runs between batches.
        return itertools.chain.from_iterable(map(self._begin, [self._latest]))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a loader cannot be pickled or copied: make one in each process, and save state_dict()"
        )

    def _begin(self, run: _Pass) -> Iterator[Any]:
        run.has_begun = True
        if run is self._latest:
            self._next = (run.epoch + 1, 0)
        is_direct = self._transforms is None and self._destination is None
        progress = run.progress if is_direct else core.Progress(run.progress.step)
        batches: Iterator[Any] = core.Batches(
            self._rows, self._entries, self._maker, self._plan, self._seed_of(run.epoch), progress
        )
        if self._transforms is not None:
            batches = self._transforms.apply(batches)
        if self._destination is not None:
            batches = self._destination.deliver(batches)
        return batches if is_direct else _counted(batches, run.progress)

    def _seed_of(self, epoch: int) -> int | None:
        return (
            None if self._seed is None else core.derive_seed(core.derive_seed(self._seed, epoch), self._rank)
        )

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Where Lightning looks for `set_epoch`."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self._set_epoch_late))

    def _set_epoch_late(self, epoch: int) -> None:
        """Lightning names the first epoch of a fit only after it has made the iterator for it."""
        waiting = self._latest
        self.set_epoch(epoch)
        if waiting is not None and not waiting.has_begun:
            if waiting.epoch != epoch:
                waiting.epoch, waiting.progress.step = epoch, 0
            self._latest = waiting

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next iterator is. A state just loaded for that same epoch still holds."""
        epoch = _integer("epoch", epoch, 0)
        self._next = (epoch, self._next[1] if epoch == self._next[0] else 0)
        self._latest = None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, as plain values. Ranks at one step have the same state."""
        epoch, step = self._next
        if self._latest is not None and self._latest.progress.step < len(self):
            epoch, step = self._latest.epoch, self._latest.progress.step
        position = {"version": _STATE_VERSION, "epoch": epoch, "step": step, "seed": self._seed}
        return position | {"memory_limit": self._limit} | self._order_settings()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iterator go on from `state`.

        In mid-epoch that takes the same rows, rank count and settings as when the state was saved.
        """
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"the state has version {state.get('version')!r}; this release reads {_STATE_VERSION}"
            )
        epoch, step = _integer("epoch", state["epoch"], 0), _integer("step", state["step"], 0)
        settings = self._order_settings()
        if self._seed is not None and self._rows.cost > min(self._limit, state["memory_limit"]):
            settings["memory_limit"] = self._limit  # It decides the order only of rows that spill.
        for name, value in settings.items():
            if step > 0 and state[name] != value:
                raise ValueError(f"cannot resume in mid-epoch: {name} was {state[name]} and is now {value}")
        if step >= len(self):
            raise ValueError(f"cannot resume at step {step}: an epoch has {len(self)} steps")
        if self._seed is not None and state["seed"] is not None:
            self._seed = _integer("seed", state["seed"], 0)
        self._next, self._latest = (epoch, step), None

    def _order_settings(self) -> dict[str, Any]:
        batch_size, balanced, drop_last = self._batching
        return {
            "rows": list(self._counts),
            "batch_size": batch_size,
            "balance": balanced,
            "drop_last": drop_last,
            "shuffle": self._seed is not None,
        }

    def rows_by_step(self) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
        """The rows in each step's batch on this rank, and on all ranks together."""
        return rows_of_ranks(self, [self._rank]), rows_of_ranks(self, range(len(self._counts)))


def _as_held(outputs: list[Output], adopter: Adopter, contents: Contents, request: Request) -> list[Output]:
    """Plan the types that the library would narrow to, so that an integer which changes is refused."""
    narrowed = {each.name: held for each in outputs if (held := adopter.held_as(each.dtype)) != each.dtype}
    if asked := [name for name in narrowed if name in request.dtypes]:
        raise ValueError(
            f"dtypes has {request.dtypes[asked[0]]} for {asked[0]!r}, which needs jax_enable_x64"
        )
    request = replace(request, dtypes={**request.dtypes, **narrowed})
    return Planner(contents.schema, contents.profiles, sum(contents.counts), request).outputs()


def rows_of_ranks(loader: Loader, ranks: Iterable[int]) -> npt.NDArray[np.int64]:
    """The rows that these ranks together have in each step."""
    total = np.zeros(len(loader), np.int64)
    for rank in ranks:
        core.BatchPlan(loader._counts, rank, *loader._batching).add_rows_to(total)
    return total


def rows_of_step(loader: Loader, epoch: int, step: int) -> list[int]:
    """Where in the shard the rows of one batch are."""
    return core.rows_of_step(loader._rows, loader._plan, loader._seed_of(epoch), step)


def _counted(batches: Iterator[Any], progress: core.Progress) -> Iterator[Any]:
    """Counts the batches that the caller has received, which is fewer than those prepared."""
    for batch in batches:
        progress.step += 1
        yield batch


def shuffle_window(loader: Loader) -> int:
    """The bytes within which this rank's spilled rows are shuffled, which decides their order; else 0."""
    return loader._rows.window_cost if loader._seed is not None and loader._rows.is_spilled else 0
