"""torchmetrics objects over all ranks. Left alone, they look for `torch.distributed` and find one process.

A metric may live anywhere, and be made at any time, so what is changed here is their common base class.
Nothing is left on the objects.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from roundel._comm import state as runtime
from roundel._comm.objects import allgather_object
from roundel._comm.process_sets import global_process_set, native_of
from roundel._job.failure import InputError

State = dict[str, Any]  # a tensor or a list for each name


class _SetAside(NamedTuple):
    metric: Any
    state: State
    updates: int


class _Process:
    """What the metrics of this process do at present. They are known by `id`, as `==` composes them."""

    def __init__(self) -> None:
        self.group: object = None  # the ranks over which they gather
        self.set_aside: dict[int, _SetAside] = {}
        self.batches: dict[int, tuple[Any, State]] | None = None


_process = _Process()


class _OnImport:
    """A function may import torchmetrics in the middle of a fit. Importing it in every fit takes seconds."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torchmetrics":
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not cls)
        if (spec := next(filter(None, others), None)) is not None:
            loader: Any = copy.copy(spec.loader)
            run = loader.exec_module
            spec.loader, loader.exec_module = loader, lambda module: (run(module), _replace_sync())
        return spec


def gather_until_shutdown() -> None:
    """From now on, `compute` takes every rank's state, unless the user said how it should."""
    _process.group = native_of(global_process_set) if runtime.size() > 1 else None
    if "torchmetrics" in sys.modules:
        _replace_sync()
    elif _OnImport not in sys.meta_path:
        sys.meta_path.insert(0, _OnImport)


@contextlib.contextmanager
def over_all_ranks() -> Iterator[None]:
    """As `gather_until_shutdown`, within this context."""
    before = _process.group
    gather_until_shutdown()
    try:
        yield
    finally:
        _process.group = before


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """What any metric is given within this context is in no result, and is forgotten at the end."""
    from torchmetrics import Metric

    set_attribute, forward, reset = Metric.__setattr__, Metric.forward, Metric.reset
    set_aside, forwarding = _process.set_aside, []

    def set_aside_first(metric: Any, name: str, value: Any) -> None:
        # An update starts by setting an attribute. `_cache` is the last one that the constructor sets.
        if id(metric) not in set_aside and "_cache" in vars(metric):
            set_aside[id(metric)] = _SetAside(metric, metric.metric_state, metric.update_count)
            vars(metric).update({key: _copy(each) for key, each in metric.metric_state.items()})
        set_attribute(metric, name, value)

    def noted_forward(metric: Any, *args: Any, **kwargs: Any) -> Any:
        forwarding.append(metric)
        try:
            return forward(metric, *args, **kwargs)
        finally:
            forwarding.pop()

    def lasting_reset(metric: Any) -> None:
        reset(metric)
        if not forwarding:  # `forward` resets too, to get the value of one batch
            set_aside.pop(id(metric), None)

    kind: Any = Metric
    kind.__setattr__, kind.forward, kind.reset = set_aside_first, noted_forward, lasting_reset
    try:
        yield
    finally:
        kind.__setattr__, kind.forward, kind.reset = set_attribute, forward, reset
        for metric, _, _ in set_aside.values():
            kept, updates = _counted(metric)
            vars(metric).update(kept, _update_count=updates)
        set_aside.clear()


def note_batches(wanted: bool) -> None:
    """Start or stop keeping what `last_batch` returns."""
    _process.batches = {} if wanted and _process.group else None


def last_batch(metric: Any) -> State | None:
    """Return the state from which `forward` last took its value, for `value_of` on any rank."""
    noted = (_process.batches or {}).get(id(metric))
    return _moved(noted[1], "cpu") if noted and noted[1] else None


def value_of(metric: Any, parts: Sequence[State]) -> Any:
    """Return what `metric` would compute from all these states together."""
    own = metric.metric_state
    vars(metric).update(_merge(metric, parts))
    try:
        return type(metric).compute(metric)  # the instance's own would gather, and cache
    finally:
        vars(metric).update(own)


def states(module: nn.Module) -> list[State]:
    """Return this rank's state of each metric in `module`, sharing its tensors."""
    return [metric.metric_state | {"_update_count": metric.update_count} for metric in _within(module)]


def load_states(module: nn.Module, saved: Sequence[Mapping[str, Any]]) -> None:
    for metric, state in zip(_within(module), saved, strict=True):
        for name, value in state.items():
            setattr(metric, name, value)
        metric.to(metric.device)


def set_aside(metric: Any) -> State:
    """Return its state, and leave it empty."""
    state = metric.metric_state | {"_update_count": metric.update_count}
    vars(metric).update(
        {name: _copy(each) for name, each in metric._defaults.items()}, _update_count=0, _computed=None
    )
    return state  # type: ignore[no-any-return]


def take_part(metric: Any) -> State:
    """Return what it has been given since `set_aside`, for `add_parts` on any rank, and leave it empty."""
    state = _compact(metric, set_aside(metric))
    return {name: _moved(state[name], "cpu", detached=True) for name in metric._defaults}


def add_parts(metric: Any, state: State, parts: Sequence[State]) -> None:
    """Give it the `state` that was set aside, and these updates in order."""
    from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

    for name, reduce in metric._reductions.items() if parts else ():
        default, own = metric._defaults[name], [part[name] for part in parts]
        if isinstance(default, list):
            new = _moved([item for each in own for item in each], _list_device(metric))
            state[name] = state[name] + new  # the members of a collection may share the list
        elif reduce is dim_zero_sum:
            state[name] = sum((each.to(metric.device) - default for each in own), state[name])
        elif reduce in (dim_zero_max, dim_zero_min):
            state[name] = reduce(
                torch.stack(torch.broadcast_tensors(state[name], *_moved(own, metric.device)))
            )
        elif reduce is dim_zero_cat:
            state[name] = reduce([state[name], *_moved(own, metric.device)])
        elif not all(_is_default(each, default) for each in own):
            raise InputError(
                f"with virtual_workers a metric's state must be a sum, an extreme or a list, "
                f"and {name!r} of {type(metric).__name__} is not"
            )
    vars(metric).update(state, _update_count=state["_update_count"] + bool(parts), _computed=None)


def _within(module: nn.Module) -> list[Any]:
    package = sys.modules.get("torchmetrics")
    return [each for each in module.modules() if isinstance(each, package.Metric)] if package else []


@functools.cache
def _replace_sync() -> None:
    from torchmetrics.metric import Metric, jit_distributed_available

    original = Metric.sync

    def sync(
        metric: Any,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        if not should_sync:
            if _process.batches is not None and metric._enable_grad:  # as it is only within `forward`
                _process.batches[id(metric)] = (metric, _compact(metric, metric.metric_state))
        elif (
            _is_gathering()
            and not (dist_sync_fn or process_group or metric.process_group or distributed_available)
            and metric.distributed_available_fn is jit_distributed_available
            and not metric._is_synced
        ):
            return _gather(metric)
        return original(metric, dist_sync_fn, process_group, should_sync, distributed_available)

    Metric.sync = torch.compiler.disable(sync)  # type: ignore[method-assign]


def _is_gathering() -> bool:
    return runtime.is_initialized() and _process.group is native_of(global_process_set)


def _gather(metric: Any) -> None:
    """One collective for the whole state, since the ranks' lists differ in length. `unsync` undoes it."""
    own, updates = _counted(metric)
    own = _compact(metric, own)
    has_rows = updates > 0 or not all(_is_default(each, metric._defaults[key]) for key, each in own.items())
    parts = allgather_object(_moved(own, "cpu") if has_rows else None, "torchmetrics")
    parts[runtime.rank()] = own if has_rows else None  # with its gradients
    metric._cache, metric._is_synced = metric.metric_state, True
    vars(metric).update(_merge(metric, [part for part in parts if part is not None] or [own]))


def _merge(metric: Any, parts: Sequence[State]) -> State:
    from torchmetrics.utilities.data import dim_zero_sum

    merged = {}
    for name, reduce in metric._reductions.items():
        values, default = [part[name] for part in parts], metric._defaults[name]
        if isinstance(default, list):
            items = _moved([x for each in values for x in each], _list_device(metric))
            merged[name] = reduce(items) if items and _concatenates(reduce) else items
            continue
        values = _moved(values, metric.device)
        if len(values) == 1:
            merged[name] = values[0].clone()
        elif _concatenates(reduce):
            merged[name] = reduce(values)
        elif reduce is dim_zero_sum:  # every rank started from the default
            merged[name] = sum(values) - (len(values) - 1) * default.to(metric.device)
        else:
            stacked = torch.stack(torch.broadcast_tensors(*values))
            merged[name] = reduce(stacked) if reduce else stacked
    return merged


def _counted(metric: Any) -> tuple[State, int]:
    """Return the state and the number of updates, without those that are `uncounted`."""
    if (aside := _process.set_aside.get(id(metric))) is None:
        return metric.metric_state, metric.update_count
    return {name: _copy(each) for name, each in metric._defaults.items()} | aside.state, aside.updates


def _compact(metric: Any, state: State) -> State:
    """Return new lists, with one tensor in place of many where they will be joined anyway."""
    joined = {
        name: [reduce(state[name])] if state[name] and _concatenates(reduce) else list(state[name])
        for name, reduce in metric._reductions.items()
        if isinstance(state[name], list)
    }
    return state | joined


def _concatenates(reduce: Callable[..., Any] | None) -> bool:
    return getattr(reduce, "__name__", "") == "dim_zero_cat"


def _list_device(metric: Any) -> Any:
    return "cpu" if metric.compute_on_cpu else metric.device


def _is_default(value: Any, default: Any) -> bool:
    return not value if isinstance(value, list) else torch.equal(value, default.to(value))


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else list(value)


def _moved(value: Any, device: Any, detached: bool = False) -> Any:
    if isinstance(value, dict):
        return {name: _moved(each, device, detached) for name, each in value.items()}
    if isinstance(value, list):
        return [_moved(each, device, detached) for each in value]
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(device, copy=True) if detached else value.to(device)
