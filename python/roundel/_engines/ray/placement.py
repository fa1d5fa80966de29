"""Finding room for a job's workers, and saying what is lacking when there is none."""

import dataclasses
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

Resources = Mapping[str, float]

_ANY_BUNDLE = -1
_POLL_SECONDS = 0.5
_WARNING_SECONDS = 10.0
_ROUNDING = 1e-6


@dataclasses.dataclass(frozen=True)
class Demand:
    """`bundles` times `per_bundle` workers that each take `resources`. A bundle's workers share a node."""

    resources: Resources
    bundles: int
    per_bundle: int = 1
    strategy: str = "PACK"
    reserves: bool = True  # otherwise each actor has only its own room, which is free again once it is lost

    @property
    def workers(self) -> int:
        return self.bundles * self.per_bundle

    @property
    def bundle(self) -> dict[str, float]:
        return {name: amount * self.per_bundle for name, amount in self.resources.items()}

    def __str__(self) -> str:
        total = _amounts({name: amount * self.workers for name, amount in self.resources.items()})
        return f"{self.workers} workers need {total}" if self.workers > 1 else f"1 worker needs {total}"


class Room:
    """The placement group that a job's workers go in."""

    def __init__(self, demand: Demand, use_current: bool, timeout: float) -> None:
        """Return once there is room, or raise TimeoutError having reserved nothing."""
        self._demand = demand
        self._timeout = timeout
        current = current_group() if use_current else None
        self._owned = current is None
        if current is None:
            self._group = _reserve(demand, timeout)
            self._bundles = [*range(demand.bundles)]
            if not demand.reserves:
                self.release()
        else:
            self._group = current
            self._bundles = self._choose_bundles()

    def actor_options(self) -> list[dict[str, Any]]:
        """Return the options of each worker's actor."""
        resources, is_held = self._demand.resources, self._demand.reserves or not self._owned
        return [
            {
                "num_cpus": resources["CPU"],
                "num_gpus": resources.get("GPU", 0),
                "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, bundle, False)
                if is_held
                else "SPREAD",
            }
            for bundle in self._bundles
            for _ in range(self._demand.per_bundle)
        ]

    def await_actors(self, greetings: list[Any]) -> None:
        """Wait for the actors' first answers. In a group that is not ours, others may have the room."""
        timeout = None if self._owned and self._demand.reserves else self._timeout
        started, waiting = ray.wait(greetings, num_returns=len(greetings), timeout=timeout)
        if waiting:
            raise TimeoutError(
                f"{self._shortfall()}, and only {len(started)} of the workers started in it within "
                f"{self._timeout:g} s (placement_group_timeout_s). Other actors or tasks may hold the rest"
            )

    def release(self) -> None:
        if self._owned:
            ray.util.remove_placement_group(self._group)

    def _choose_bundles(self) -> list[int]:
        demand = self._demand
        fits = [times(demand.bundle, bundle) for bundle in self._group.bundle_specs]
        if demand.strategy == "STRICT_SPREAD":
            # The last ones, since the first is where Tune puts the trial itself.
            chosen = [index for index, count in enumerate(fits) if count][-demand.bundles :]
        else:
            chosen = [_ANY_BUNDLE] * min(sum(fits), demand.bundles)
        if len(chosen) < demand.bundles or _room_in(self._group, demand.resources) < demand.workers:
            raise TimeoutError(
                f"{self._shortfall()}, so they can never start. Give it {demand.bundles} bundle(s) of "
                f"{demand.bundle} beside the caller's own, or pass use_current_placement_group=False"
            )
        return chosen

    def _shortfall(self) -> str:
        bundles, names = self._group.bundle_specs, self._demand.resources
        return (
            f"{self._demand}, but the current placement group has {_amounts(_total(bundles, names))} "
            f"in {len(bundles)} bundle(s), of which the caller takes {_amounts(_total([_own()], names))}"
        )


def current_group() -> PlacementGroup | None:
    """Return the placement group that this process runs in. It connects to Ray, as any use of Ray does."""
    group: PlacementGroup | None = ray.util.get_current_placement_group()
    return group


def capacity(resources: Resources, use_current: bool) -> int:
    """Count the workers that there would be room for if nothing ran but the caller."""
    group = current_group()
    if group is None:
        held = [(ray.get_runtime_context().get_node_id(), _own())]
    elif use_current:
        return _room_in(group, resources)
    else:
        homes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        held = [(homes[index], bundle) for index, bundle in enumerate(group.bundle_specs)]
    return sum(
        times(resources, _less(offered, _total([share for home, share in held if home == node], resources)))
        for node, offered in _nodes().items()
    )


def free(resources: Resources, use_current: bool, running: int) -> int:
    """Count the further workers that could start now, beside those of the job that are `running`."""
    spare = capacity(resources, use_current) - running
    return (
        spare if use_current and current_group() else min(spare, times(resources, ray.available_resources()))
    )


def has_gpu(use_current: bool) -> bool:
    """Whether there is a GPU to wait for."""
    if (group := current_group()) is not None and use_current:
        return _room_in(group, {"GPU": 1}) > 0
    return any(node.get("GPU") for node in _nodes().values())


def await_free(demand: Demand, timeout: float, purpose: str = "") -> None:
    """Return once `demand` could be met, reserving nothing. Meanwhile an autoscaler sees the need."""
    ray.util.remove_placement_group(_reserve(demand, timeout, purpose))


def _reserve(demand: Demand, timeout: float, purpose: str = "") -> PlacementGroup:
    group: PlacementGroup = ray.util.placement_group([demand.bundle] * demand.bundles, demand.strategy)
    try:
        _wait(group, timeout, lambda: purpose + _shortage(demand))
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
    return group


def _wait(group: PlacementGroup, timeout: float, shortage: Callable[[], str]) -> None:
    start, warned = time.monotonic(), False
    while not group.wait(_POLL_SECONDS):  # in steps, since Ctrl-C does not reach into it
        waited = time.monotonic() - start
        if waited + _POLL_SECONDS > timeout:
            raise TimeoutError(f"{shortage()}. No room came within {timeout:g} s (placement_group_timeout_s)")
        if waited > _WARNING_SECONDS and not warned:
            warned = True
            warnings.warn(f"{shortage()}. Waiting for up to {timeout:g} s", RuntimeWarning, stacklevel=1)


def _shortage(demand: Demand) -> str:
    nodes, names = [*_nodes().values()], demand.resources
    free = _amounts(_total([ray.available_resources()], names))
    text = f"{demand}, but the Ray cluster has {_amounts(_total(nodes, names))}, with {free} free"
    fits = [times(demand.bundle, node) for node in nodes]
    large_enough = sum(map(bool, fits))
    if demand.strategy == "STRICT_SPREAD" and large_enough < demand.bundles:
        each = _amounts(demand.bundle)
        return f"{text}. It takes {demand.bundles} node(s) with {each} each, and there are {large_enough}"
    if sum(fits) >= demand.bundles:
        return f"{text}. Other actors or tasks hold the rest, as Spark's executors do until Spark is stopped"
    if times(demand.bundle, _total(nodes, names)) >= demand.bundles:
        return f"{text}. A worker's share must be on one node, which leaves room for {sum(fits)}"
    return text


def _nodes() -> dict[str, Resources]:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _own() -> Resources:
    """What the calling task or actor takes. A driver takes nothing, and Ray refuses to be asked."""
    context = ray.get_runtime_context()
    resources: Resources = context.get_assigned_resources() if context.worker.mode == ray.WORKER_MODE else {}
    return resources


def _room_in(group: PlacementGroup, resources: Resources) -> int:
    bundles = group.bundle_specs
    left = _less(_total(bundles, resources), _own())
    return min(times(resources, left), sum(times(resources, bundle) for bundle in bundles))


def _less(offered: Resources, taken: Resources) -> Resources:
    return {name: amount - taken.get(name, 0) for name, amount in offered.items()}


def times(wanted: Resources, offered: Resources) -> int:
    return min(int(offered.get(name, 0) / amount + _ROUNDING) for name, amount in wanted.items())


def _total(places: list[Any], names: Iterable[str]) -> dict[str, float]:
    return {name: sum(place.get(name, 0) for place in places) for name in names}


def _amounts(resources: Resources) -> str:
    return " and ".join(f"{amount:g} {name}{'s' * (amount != 1)}" for name, amount in resources.items())


def draining_nodes() -> set[str]:
    """Ray has no public call for this; Ray Data and Ray Train use the same one."""
    return set(ray._private.state.state.get_draining_nodes())
