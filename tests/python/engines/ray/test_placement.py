"""Where workers go: on several nodes, inside a placement group, or nowhere for want of room."""

import contextlib
import os

import numpy as np
import pyarrow as pa
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

import roundel
import roundel.ray
from roundel._engines.ray.engine import with_gpus
from roundel.ray import RayBackend
from support.engine_contract import sum_ranks
from support.jobs import schema_of
from support.ray_cluster import CPUS, GPUS
from support.ray_jobs import dataset_of, executor
from support.watching import wait_until

BLOCK_ROWS = 20_000  # smaller objects do not go to the object store


@contextlib.contextmanager
def reserved(bundles):
    group = ray.util.placement_group(bundles)
    try:
        assert group.wait(60)
        yield group
    finally:
        ray.util.remove_placement_group(group)


def node_id():
    return ray.get_runtime_context().get_node_id()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_workers": 5}, f"5 workers need 5 CPUs, but the Ray cluster has {CPUS} CPUs"),
        ({"num_workers": 3, "use_gpu": True}, f"need 3 CPUs and 3 GPUs, .* has {CPUS} CPUs and {GPUS} GPUs"),
        ({"num_hosts": 2}, r"It takes 2 node\(s\) with 1 CPU each, and there are 1"),
    ],
)
def test_too_small_a_cluster_gives_both_numbers(ray_cluster, options, message):
    with pytest.raises(TimeoutError, match=f"{message}.* within 0.5 s"):
        executor(placement_timeout=0.5, **options).start()


@pytest.mark.oldest
def test_cpus_that_others_hold_are_reported_and_never_waited_for_without_end(ray_cluster, monkeypatch):
    ready = dataset_of([[1, 2]])
    lazy = ready.map(lambda row: row)
    monkeypatch.setenv("ROUNDEL_PLACEMENT_TIMEOUT", "0.5")
    held = f"but the Ray cluster has {CPUS} CPUs, with 0 CPUs free. Other actors or tasks hold the rest"
    with reserved([{"CPU": CPUS}]):
        wait_until(lambda: "CPU" not in ray.available_resources())
        for ds in (ready, lazy):
            with pytest.raises(TimeoutError, match=f"2 workers need 2 CPUs, {held}"):
                roundel.run_on_dataframe(print, ds, num_proc=2)
        with pytest.raises(TimeoutError, match=f"Ray Data cannot compute the Dataset.* 1 CPU, {held}"):
            schema_of(lazy)


def test_a_fit_reserves_gpus_if_there_are_enough(ray_cluster):
    def reserves(wish, **options):
        return bool(with_gpus(RayBackend(**options), wish).use_gpu)

    assert [reserves(None), reserves(None, num_proc=GPUS), reserves(True, num_proc=GPUS + 1)] == [True] * 3
    assert [reserves(False), reserves(None, num_proc=GPUS + 1), reserves(True, use_gpu=False)] == [False] * 3


@pytest.mark.oldest
def test_the_callers_placement_group_is_used_and_left_standing(ray_cluster):
    def trial():
        errors = []
        for options in ({"num_workers": 3}, {"num_workers": 1, "use_current_placement_group": False}):
            try:
                executor(placement_timeout=0.5, **options).start()
            except TimeoutError as error:
                errors.append(str(error))
        return errors, roundel.run_on_dataframe(lambda _: ray.util.get_current_placement_group().id.hex(), ds)

    ds = dataset_of([[1, 2]])  # making one takes a CPU
    with reserved([{"CPU": 1}] * CPUS) as group:
        inside = ray.remote(max_retries=0, scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))(
            trial
        )
        (too_many, outside), groups = ray.get(inside.remote(), timeout=60)
        assert "3 workers need 3 CPUs, but the current placement group has 3 CPUs" in too_many
        assert "the caller takes 1 CPU" in too_many
        assert "1 worker needs 1 CPU, but the Ray cluster has 3 CPUs, with 0 CPUs free" in outside
        assert groups == [group.id.hex()] * 2
        assert ray.util.placement_group_table(group)["state"] == "CREATED"


def test_by_default_a_job_leaves_out_what_its_caller_holds(ray_cluster):
    @ray.remote(num_cpus=1, num_gpus=1)
    class Caller:
        def ranks(self, **options):
            return len(roundel.ray.run_on_dataframe(repr, ds, placement_group_timeout_s=20, **options))

        def fits_on_gpus(self):
            return bool(with_gpus(RayBackend(GPUS), None).use_gpu)

    ds = dataset_of([[1, 2]])
    caller = Caller.remote()
    assert ray.get([caller.ranks.remote(), caller.fits_on_gpus.remote()]) == [CPUS - 1, False]
    ray.kill(caller)
    with reserved([{"CPU": 1, "GPU": 1}, {"CPU": 1}]) as group:  # all of it is closed to a job outside it
        caller = Caller.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0)).remote()
        assert ray.get(caller.ranks.remote(use_current_placement_group=False)) == CPUS - 2


@pytest.mark.newest
def test_an_executor_runs_in_each_tune_trial(ray_cluster, tmp_path):
    from ray import tune

    def trial(config):
        running = executor(num_workers=2)
        running.start()
        total = running.run(sum_ranks)[0]
        groups = running.run(ray.util.get_current_placement_group)
        running.shutdown()
        shared = {group.id for group in groups} == {ray.util.get_current_placement_group().id}
        return {"score": total * config["scale"], "shared": shared}

    bundles = tune.PlacementGroupFactory([{"CPU": 1}] * CPUS)
    results = tune.Tuner(
        tune.with_resources(trial, bundles),
        param_space={"scale": tune.grid_search([1, 10])},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert sorted((each.metrics["score"], each.metrics["shared"]) for each in results) == [
        (3, True),
        (30, True),
    ]


def test_on_two_nodes_ranks_read_their_own_nodes_blocks(ray_cluster, ray_clusters):
    @ray.remote(num_cpus=0)
    def make_block(number):
        ids = np.arange(number * BLOCK_ROWS, (number + 1) * BLOCK_ROWS)
        return pa.table({"id": ids, "home": pa.repeat(node_id(), BLOCK_ROWS)})

    def work(shard):
        table = shard.to_arrow()
        blocks = np.unique(table["id"].to_numpy() // BLOCK_ROWS).tolist()
        return node_id(), set(table["home"].unique().to_pylist()), blocks, os.environ["HOROVOD_LOCAL_SIZE"]

    def place():
        names = ("HOSTNAME", "LOCAL_RANK", "CROSS_RANK")
        return sum_ranks(), node_id(), *(os.environ[f"HOROVOD_{name}"] for name in names)

    second = ray_clusters.add_node(cpus=2)
    try:
        a, b = sorted([ray_cluster.head_node.node_id, second.node_id])
        refs = [
            make_block.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(number)
            for number, node in enumerate([b, a, b, a])
        ]
        ds = ray.data.from_arrow_refs(refs)
        anywhere = roundel.ray.run_on_dataframe(work, ds, num_proc=2, locality=False)
        assert [blocks for _, _, blocks, _ in anywhere] == [[0, 1], [2, 3]]
        # That job has left copies of blocks on the other node, which must not change the deal.
        assert roundel.run_on_dataframe(work, ds, num_proc=2) == [
            (a, {a}, [1, 3], "1"),
            (b, {b}, [0, 2], "1"),
        ]

        running = executor(num_hosts=2, num_workers_per_host=2)
        running.start()
        assert running.run(place) == [
            (10, node, node, local, cross) for node, cross in ((a, "0"), (b, "1")) for local in "01"
        ]
        ray_cluster.remove_node(second)
        lost = "[01]" if second.node_id == a else "[23]"
        with pytest.raises(roundel.WorkerError, match=f"^rank {lost} "):
            running.run(sum_ranks)
    finally:
        if second in ray_cluster.worker_nodes:
            ray_cluster.remove_node(second)
        wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)
