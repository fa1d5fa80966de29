"""What the driver has decided about a fit, as every worker gets it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from roundel._data.schema import find
from roundel._data.steps.step import Step, leaf_for
from roundel._fit.preprocess import Functions, Preprocess
from roundel._fit.state import FitState
from roundel._fit.stores.run_folder import CheckpointFile
from roundel._fit.tensors import TensorSpec, by_column, check_schema, conversion


@dataclasses.dataclass(frozen=True)
class Plan:
    """The checked settings of a fit."""

    features: Sequence[TensorSpec]
    labels: Sequence[TensorSpec]
    sample_weight: TensorSpec | None
    batch_size: int
    use_gpu: bool | None
    transformation: Callable[..., Any] | None = None
    preprocess: Preprocess = dataclasses.field(default_factory=Preprocess)
    format: str = "torch"  # of the batches
    label_pad: int | None = None  # for ragged labels, if the loss leaves that value out

    # `evaluate` needs none of the rest.
    augment: Callable[..., Any] | None = None
    val_batch_size: int = 1
    epochs: int = 1
    train_steps: int | None = None  # in an epoch, if that is not one pass
    validation_steps: int | None = None
    validation: str | float | None = None
    validation_group: str | None = None
    shuffle: bool = False
    scale_lr: bool = False
    learning_rate: float | None = None
    show_progress: bool = False
    asks_driver: bool = False  # after each epoch, whether to stop
    checkpoint_steps: int | None = None
    max_restarts: int = 0
    virtual_workers: int | None = None
    is_elastic: bool = False
    start: FitState = FitState(0)
    seed_was_given: bool = False
    file: CheckpointFile | None = None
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
    def columns(self) -> list[str]:
        """Those that the tensors are made of."""
        return [column for spec in self.tensors for column in spec.columns]

    @property
    def other_columns(self) -> list[str]:
        """Those of the labels and the weight."""
        return [spec.column for spec in self.tensors[len(self.features) :]]

    @property
    def repeatable(self) -> bool:
        """Whether each rank must get the same rows as in another run: for the seed's sake, or to resume."""
        return not self.virtual_workers and (self.seed_was_given or self.stops_within_passes)

    @property
    def takes_checkpoints(self) -> bool:
        return self.file is not None or self.max_restarts > 0 or self.is_elastic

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
            "feature_cols": [list(spec.side_by_side) or spec.column for spec in self.features],
            "the fitted steps": [repr(step) for step in self.preprocess.steps if isinstance(step, Step)],
            "the keywords of feature_cols": [spec.keyword for spec in self.features],
            "label_cols": [spec.column for spec in self.labels],
            "sample_weight_col": self.sample_weight and self.sample_weight.column,
            "batch_size": self.batch_size,
            "virtual_workers": self.virtual_workers,
            "validation": self.validation,
            "validation_group_col": self.validation_group,
            "the random_seed that drew the validation rows": self.start.seed if is_drawn else None,
        }

    @property
    def stored_epochs(self) -> int | None:
        """The epochs that the run's checkpoint has finished, if it has one."""
        return None if self.resume_from is None else self.start.epochs

    def with_preprocess(self, preprocess: Preprocess) -> "Plan":
        return dataclasses.replace(self, preprocess=preprocess)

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

    def plain(self, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """Return one for each of their columns that no fitted step replaces."""
        return by_column(specs, but=self.preprocess.columns)

    @property
    def has_functions(self) -> bool:
        """Whether the user's code stands between the columns and the model."""
        return bool(self.transformation or self.preprocess.rest or self.augment)

    def check_schema(self, schema: pa.Schema) -> None:
        """Refuse what the schema alone shows to be wrong."""
        seen: set[str] = set()
        for step in self.preprocess.leading:
            for name in step.columns:
                find(name, schema)
                if name not in self.columns:
                    raise ValueError(f"{step!r} names {name!r}, which is neither a feature nor a label")
                if name not in seen:
                    leaf_for(step, name, schema)
                seen.add(name)
        is_transformed = bool(self.transformation or self.preprocess.rest)
        check_schema(
            schema, self.plain(self.tensors), is_transformed, self.start.encodings.get("categories", ())
        )

    def batch_specs(self) -> Sequence[TensorSpec]:
        """Return `tensors` as a batch has them."""
        return self.tensors

    def functions(self, augments: bool = False) -> Functions | None:
        """Return what makes the batches from the columns, unless a loader does that by itself."""
        if not self.preprocess.rest and self.augment is None:
            return None
        specs, count = self.batch_specs(), len(self.features)
        augment = self.augment if augments else None
        features, others, seed = specs[:count], specs[count:], self.start.seed
        return Functions(
            self.preprocess, features, others, self.format, augment, seed, label_pad=self.label_pad
        )

    def loader_keywords(self) -> dict[str, Any]:
        """Return what makes a loader produce the batches."""
        return conversion(self.tensors, self.transformation) | {"format": self.format}
