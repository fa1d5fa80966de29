"""What a running `Trainer` holds and its checkpoint leaves out, as tensors and plain values."""

from collections.abc import Mapping
from typing import Any

from roundel._frameworks.lightning import checkpoint, hooks
from roundel._frameworks.torch import container, per_rank, stateful_metrics

_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx", "metric_attribute"),
)


def logged(trainer: Any) -> dict[str, Any]:
    """Return the latest value of each name. They outlast the epoch in which they were logged."""
    values = {"for_loggers": trainer.logged_metrics, "for_callbacks": trainer.callback_metrics}
    return checkpoint.divide(values)[0]


def load_logged(trainer: Any, saved: Mapping[str, Any]) -> None:
    trainer._logger_connector._logged_metrics.update(saved.get("for_loggers", {}))
    trainer._logger_connector._callback_metrics.update(saved.get("for_callbacks", {}))


def unstart_epoch(dumped: Mapping[str, Any]) -> None:
    """Make Lightning's checkpoint say that the current epoch has not begun, so that its hooks run again."""
    for counts in dumped["loops"]["fit_loop"]["epoch_progress"].values():
        counts["ready"] = counts["started"] = counts["processed"]


def mid_epoch(trainer: Any) -> dict[str, Any]:
    """Return what this rank has gathered in the current epoch."""
    module, results = trainer.lightning_module, trainer.fit_loop.epoch_loop._results
    own = {
        "buffers": per_rank.stored_buffers(module),
        "epoch_rows": results.epoch_rows,
        "results": [_describe(result) for _, result in results.valid_items() if result.update_called],
        "torchmetrics": stateful_metrics.states(module),
    }
    outputs, objects = checkpoint.divide({"outputs": _opening(trainer).training.of_loader(0)})
    return container.plain(own, "the epoch's state") | outputs | {"objects": objects}  # type: ignore[no-any-return]


def load_mid_epoch(trainer: Any, own: Mapping[str, Any], steps: int) -> None:
    """Undo `mid_epoch`, in an epoch that is about to take its first step, and make `steps` count as taken."""
    module, loop = trainer.lightning_module, trainer.fit_loop.epoch_loop
    done = loop.batch_progress.current
    done.ready = done.started = done.processed = done.completed = steps
    trainer._logger_connector._first_loop_iter = False  # or the next step would clear the sums
    per_rank.load_buffers(module, own["buffers"])
    stateful_metrics.load_states(module, own["torchmetrics"])
    own = {**own, **{key: checkpoint.revive(key, each) for key, each in own.get("objects", {}).items()}}
    _opening(trainer).training.of_loader(0).extend(own.get("outputs", ()))
    loop._results.epoch_rows = own["epoch_rows"]
    for described in own["results"]:
        options, sums = described["options"], described["sums"]
        value = sums["value"].to(module.device) if sums else module.get_submodule(options["metric_attribute"])
        loop._results.log(value=value, **options)
        result = loop._results[f"{options['fx']}.{options['name']}"]
        result.stands_for_epoch = described["stands_for_epoch"]
        for name, total in sums.items():
            setattr(result, name, total.to(module.device))


def _describe(result: Any) -> dict[str, Any]:
    options = {name: getattr(result.meta, name) for name in _OPTIONS}
    return {
        "options": options | {"reduce_fx": result.meta.reduce_fx.__name__},
        "sums": result.metric_state,  # none if a torchmetrics object was logged
        "stands_for_epoch": result.stands_for_epoch,
    }


def _opening(trainer: Any) -> hooks.Opening:
    return next(callback for callback in trainer.callbacks if isinstance(callback, hooks.Opening))
