"""What the driver has decided about a fit, as every worker gets it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from roundel._fit.state import FitState
from roundel._fit.stores.run_folder import CheckpointFile
from roundel._fit.tensors import TensorSpec, check_schema, conversion


@dataclasses.dataclass(frozen=True)
class Plan:
    """The checked settings of a fit."""

    features: Sequence[TensorSpec]
    labels: Sequence[TensorSpec]
    sample_weight: TensorSpec | None
    batch_size: int
    val_batch_size: int
    epochs: int
    train_steps: int | None  # in an epoch, if that is not one pass
    validation_steps: int | None
    validation: str | float | None
    transformation: Callable[..., Any] | None
    shuffle: bool
    scale_lr: bool
    show_progress: bool
    use_gpu: bool | None
    checkpoint_steps: int | None
    max_restarts: int
    start: FitState
    seed_was_given: bool
    file: CheckpointFile | None
    open_ended: bool = False  # whether the framework trains until something stops it, whatever `epochs` says
    warm_start: bool = False
    resume_from: bytes | None = None  # a checkpoint to go on from
    is_restart: bool = False  # whether this same fit took it, in this call or in one that was interrupted
    keeps_best: bool = True  # whether its best figure was judged on the same rows
    weights_from: bytes | None = None  # another run's checkpoint, of which only the weights are taken

    @property
    def first_epoch(self) -> int:
        """The epochs that the run had finished before this fit, whichever attempt this is."""
        return self.start.epochs - len(self.start.history)

    @property
    def tensors(self) -> list[TensorSpec]:
        """The tensors of a batch, in the order of its keys."""
        return [*self.features, *self.labels, *([self.sample_weight] if self.sample_weight else [])]

    @property
    def repeatable(self) -> bool:
        """Whether each rank must get the same rows as in another run: for the seed's sake, or to resume."""
        return self.seed_was_given or self.stops_within_passes

    @property
    def takes_checkpoints(self) -> bool:
        return self.file is not None or self.max_restarts > 0

    @property
    def stops_within_passes(self) -> bool:
        """Whether this fit takes, or goes on from, a checkpoint in the middle of a pass over the rows."""
        within = self.checkpoint_steps or self.train_steps or self.start.place.step
        return self.takes_checkpoints and bool(within)

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that all the fits of a run share. The workers add the rows and the model."""
        is_drawn = isinstance(self.validation, float)
        return {
            "feature_cols": [spec.column for spec in self.features],
            "label_cols": [spec.column for spec in self.labels],
            "sample_weight_col": self.sample_weight and self.sample_weight.column,
            "batch_size": self.batch_size,
            "validation": self.validation,
            "the random_seed that drew the validation rows": self.start.seed if is_drawn else None,
        }

    @property
    def stored_epochs(self) -> int | None:
        """The epochs that the run's checkpoint has finished, if it has one."""
        return None if self.resume_from is None else self.start.epochs

    def restarting(self, reached: FitState, checkpoint: bytes) -> "Plan":
        """Return the plan that goes on from this fit's own checkpoint."""
        return dataclasses.replace(
            self, start=reached, resume_from=checkpoint, is_restart=True, keeps_best=True, weights_from=None
        )

    def cannot_resume(self, cause: object) -> str:
        """Return the message that refuses the run's checkpoint."""
        if self.file is None:
            return f"cannot resume from the fit's last checkpoint. The cause: {cause}"
        return (
            f"cannot resume from {self.file.path}, which was left as it is; "
            f"choose another run_id to start afresh. The cause: {cause}"
        )

    def check_schema(self, schema: pa.Schema) -> None:
        """Refuse what the schema alone shows to be wrong."""
        check_schema(
            schema, self.tensors, self.transformation is not None, self.start.encodings.get("categories", ())
        )

    def loader_keywords(self) -> dict[str, Any]:
        """Return what makes a loader produce the batches."""
        return conversion(self.tensors, self.transformation)
