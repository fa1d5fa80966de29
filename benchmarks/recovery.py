"""Kill one of four workers of the taxi model, and time the pause until the next step, beside Ray Train."""

from harness.program import flags
from support import loopback

if __name__ == "__main__":  # before Ray is imported
    loopback.confine()

import contextlib
import functools
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
import torch
from ray import train
from ray.train.torch import TorchTrainer, prepare_model

import roundel
from harness import BENCHMARKS
from harness.diary import Diary
from harness.tables import Target, judged, print_table, spread
from harness.taxi import COLUMNS, make_rows
from harness.turns import medians, take_turns
from ranks.workloads import BATCH, FEATURES, TaxiOfColumns, taxi, taxi_arguments

WORKERS, STEPS, KILLED_AT, SAVED_EVERY = 4, 100, 50, 20
ELASTIC = {"num_proc": (2, WORKERS)}
RESTARTING = {"num_proc": WORKERS, "max_restarts": 1, "checkpoint_every_n_steps": SAVED_EVERY}


def fit_roundel(rows: Any, settings: dict[str, Any], diary: Diary, folder: str) -> None:
    given = {"model": TaxiOfColumns, "optimizer": diary.optimizer}
    roundel.TorchEstimator(**taxi_arguments(1) | given | settings).fit(rows)


def fit_ray_train(diary: Diary, folder: str) -> None:
    """At its best: each worker makes its own rows, so that no time goes into reading them again."""

    def loop() -> None:
        model, first = taxi(), 0
        if checkpoint := train.get_checkpoint():
            weights, first = torch.load(Path(checkpoint.path, "state.pt"))
            model.load_state_dict(weights)
        wrapped, optimizer = prepare_model(model), diary.optimizer(model)
        x, y = torch.from_numpy(make_rows(BATCH)).split([len(FEATURES), 1], dim=1)
        for step in range(first + 1, STEPS + 1):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(wrapped(x), y).backward()
            optimizer.step()
            if step % SAVED_EVERY == 0:
                with tempfile.TemporaryDirectory() as own:
                    torch.save((model.state_dict(), step), Path(own, "state.pt"))
                    saves = train.get_context().get_world_rank() == 0
                    train.report({}, train.Checkpoint.from_directory(own) if saves else None)

    TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=WORKERS),
        run_config=train.RunConfig(storage_path=folder, failure_config=train.FailureConfig(max_failures=1)),
    ).fit()


def pause_of(fit: Callable[[Diary, str], None]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        fit(diary := Diary(folder, KILLED_AT), folder)
        return diary.longest_pause()


def main() -> None:
    options = flags(__doc__, turns=(3, 1)).parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [BENCHMARKS, Path(loopback.__file__).parents[1]]))
    rows = pa.table(list(make_rows(WORKERS * STEPS * BATCH).T), names=COLUMNS)
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its warnings, which must stay out of the page
        ray.init(
            "local", num_cpus=2 * WORKERS, include_dashboard=False, log_to_driver=False, logging_level="error"
        )
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        fits = {
            "Elastic, on local processes": functools.partial(fit_roundel, rows, ELASTIC),
            "`max_restarts`, on local processes": functools.partial(fit_roundel, rows, RESTARTING),
            "Elastic, on Ray": functools.partial(fit_roundel, ray.data.from_arrow(rows), ELASTIC),
            "Ray Train": fit_ray_train,
        }
        times = take_turns(
            {name: functools.partial(pause_of, fit) for name, fit in fits.items()}, options.turns
        )
        ray.shutdown()
    local, restarting, on_ray, theirs = medians(times).values()
    cells = (
        ["", Target("at most", 1, " s").verdict(local)],
        judged(restarting, local, Target("at least", 10)),
        ["", ""],
        judged(theirs, on_ray, None),
    )
    print_table(
        ["Fit", "Seconds", "Over the row above", "Target"],
        ([name, spread(times[name]), *own] for name, own in zip(fits, cells, strict=True)),
        f"The median and range of {options.turns} turns.",
    )


if __name__ == "__main__":
    main()
