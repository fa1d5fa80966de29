"""The two callbacks with which the strategy surrounds the user's."""

from typing import Any

from roundel._frameworks.lightning import legacy
from roundel._frameworks.lightning.packages import Mixin, derive
from roundel._frameworks.torch.per_rank import synchronize_buffers


class Opening(Mixin):
    """Runs first, so that the user's callbacks see global values and buffers."""

    def __init__(self, module: Any) -> None:
        self.training = legacy.Outputs(module, "training")
        self._validation = legacy.Outputs(module, "validation")
        self._test = legacy.Outputs(module, "test")

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        legacy.call_hook(trainer, "on_epoch_start")

    on_validation_epoch_start = on_test_epoch_start = on_train_epoch_start

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        legacy.call_hook(trainer, "on_batch_start")

    def on_train_batch_end(self, trainer: Any, module: Any, output: Any, *_: Any) -> None:
        self.training.add(trainer.strategy._own_output, trainer.strategy._share.rows)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, output: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        self._validation.add(output, trainer.strategy._share.rows, loader)

    def on_test_batch_end(
        self, trainer: Any, module: Any, output: Any, batch: Any, index: int, loader: int = 0
    ) -> None:
        self._test.add(output, trainer.strategy._share.rows, loader)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        synchronize_buffers(module, trainer.fit_loop.epoch_loop._results.epoch_rows)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        synchronize_buffers(module, trainer._results.epoch_rows)
        _hand_over(trainer, self.training, 1)

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        _hand_over(trainer, self._validation, trainer._evaluation_loop.num_dataloaders)

    def on_test_epoch_end(self, trainer: Any, module: Any) -> None:
        _hand_over(trainer, self._test, trainer._evaluation_loop.num_dataloaders)


class Closing(Mixin):
    """Runs last, which is just before the module's own hook."""

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        legacy.call_hook(trainer, "on_batch_end")

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        _end_epoch_after(trainer, module, "on_train_epoch_end")

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        _end_epoch_after(trainer, module, "on_validation_epoch_end")

    def on_test_epoch_end(self, trainer: Any, module: Any) -> None:
        _end_epoch_after(trainer, module, "on_test_epoch_end")


def surround_callbacks(trainer: Any, package: str) -> None:
    users = [callback for callback in trainer.callbacks if not isinstance(callback, Opening | Closing)]
    opening, closing = (derive(package, mixin, "Callback") for mixin in (Opening, Closing))
    trainer.callbacks = [opening(trainer.lightning_module), *users, closing()]


def _hand_over(trainer: Any, outputs: legacy.Outputs, loaders: int) -> None:
    outputs.hand_over(loaders)
    trainer._logger_connector.settle(on_step=False)


def _end_epoch_after(trainer: Any, module: Any, name: str) -> None:
    """Lightning has no hook between the module's and those that monitor its values, such as early stopping.

    The replacement removes itself first, so the user's code never sees it.
    """
    hook, was_own = getattr(module, name), name in vars(module)

    def once() -> None:
        del vars(module)[name]
        if was_own:
            vars(module)[name] = hook
        hook()
        legacy.call_hook(trainer, "on_epoch_end")
        trainer._logger_connector.settle(on_step=False)

    vars(module)[name] = once
