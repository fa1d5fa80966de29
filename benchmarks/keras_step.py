"""Time a step of KerasEstimator on two ranks, beside Keras alone on each of the same two cores.

Importing Keras takes longer than training does, so the two take turns within one job: after each epoch of
the estimator's, every rank trains a model of its own with `model.fit`, in its own time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import roundel
from harness import RANKS
from harness.program import flags
from harness.tables import Target, judged, micros, print_table
from harness.turns import medians

TARGET = Target("at most", 1.3)
BACKENDS = ["torch", "tensorflow", "jax"]
STEPS = 100  # in an epoch


def measure(turns: int) -> dict[str, float]:
    """Return the median seconds per step. The estimator's epochs include their checkpoints."""
    import keras

    import roundel.keras as hvd
    from ranks.keras_models import BATCH, make_rows, mnist

    def slowest(began: float) -> float:
        return max(hvd.allgather_object((time.perf_counter() - began) / STEPS))

    class Alone(keras.callbacks.Callback):
        """Its epochs are timed from within, which leaves out what each call of fit sets up."""

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            hvd.barrier()
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            self.seconds = slowest(self.began)

    class Turns(keras.callbacks.Callback):
        def on_train_begin(self, logs: Any = None) -> None:
            self.rival, self.rows, self.times = mnist(), make_rows("mnist", STEPS * BATCH), {}

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            if epoch > 1:  # the first of each warms up
                self.times = {"ours": slowest(self.began), "alone": self.alone.seconds}
            self.alone = Alone()
            self.rival.fit(*self.rows, BATCH, verbose=0, callbacks=[self.alone])
            self.began = time.perf_counter()

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            logs.update(self.times)

    x, y = make_rows("mnist", RANKS * STEPS * BATCH)
    model = mnist()
    fitted = roundel.KerasEstimator(
        model=model,
        feature_cols=["x"],
        label_cols=["y"],
        batch_size=BATCH,
        epochs=turns + 2,
        callbacks=[Turns()],
        num_proc=RANKS,
        verbose=0,
    ).fit(pa.table({"x": pa.FixedSizeListArray.from_arrays(x.ravel(), x[0].size), "y": y}))
    history, weights = fitted.getHistory(), fitted.getModel().get_weights()
    assert 0 < history["loss"][-1] < 3, "training went wrong"
    assert not any(map(np.array_equal, weights, model.get_weights())), "a layer did not train"
    return medians({name: history[name] for name in ("alone", "ours")})


def measure_on(backend: str, turns: int) -> dict[str, float]:
    """Run `measure` in a new process, where Keras cannot spend seconds on importing the other frameworks."""
    # With one core for each rank, a second thread would only take it from the other.
    env = dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "NPROC"], "1")
    with tempfile.TemporaryDirectory() as folder:
        for other in set(BACKENDS) - {backend}:
            Path(folder, f"{other}.py").write_text("raise ImportError")
        env |= {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "2", "PYTHONPATH": folder}
        command = [sys.executable, __file__, "--here", "--turns", str(turns)]
        return dict(json.loads(subprocess.check_output(command, env=os.environ | env).splitlines()[-1]))


def main() -> None:
    parser = flags(__doc__, turns=(21, 1))
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--here", action="store_true", help="measure in this process, on KERAS_BACKEND")
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options.turns)))
        return
    rows = []
    for backend in options.backends:
        times = measure_on(backend, options.turns)
        alone, ours = times["alone"], times["ours"]
        rows.append([f"Keras on {backend}", micros(alone), micros(ours), *judged(ours, alone, TARGET)])
    header = ["Estimator", "Alone, µs", "Estimator, µs", "Ratio", "Target"]
    print_table(header, rows, f"Medians of {options.turns} turns.")


if __name__ == "__main__":
    main()
