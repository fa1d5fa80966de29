"""From the workers' outcomes to the parameters that all fitted models share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roundel._data.steps.step import Step, with_records
from roundel._fit import transformation
from roundel._fit.fit import Outcome
from roundel._fit.plan import Plan
from roundel._fit.prediction.outputs import describe_outputs
from roundel._fit.tensors import LABELS, as_given, is_lengths


def parameters_from(plan: Plan, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    first, features = outcomes[0], plan.features
    sizes = next((outcome.output_sizes for outcome in outcomes if outcome.output_sizes), None)
    labels = [label.column for label in plan.labels]
    metadata = {
        "outputs": describe_outputs(first.schema, labels or [LABELS], sizes) if sizes else [],
        **first.columns,
        "transformation": transformation.record(features, [each.transformation for each in outcomes]),
    }
    keys = [spec.key for spec in plan.batch_specs()]
    shapes: list[Any] = [spec.shape for spec in features]
    if plan.preprocess.rest:
        others = set(keys[len(features) :]) - {column for spec in features for column in spec.columns}
        metadata["inputs"] = {key: list(each) for key, each in first.batch.items() if key not in others}
        metadata["raw"] = next(
            {key: list(own) for key, own in each.raw.items()} for each in outcomes if each.raw
        )
        metadata["samples"] = _two_that_differ([row for each in outcomes for row in each.label_samples])
    else:
        seen = [shape or first.batch.get(key, ([-1],))[0] for shape, key in zip(shapes, keys, strict=False)]
        metadata["shapes"] = list(map(list, seen))
        is_ragged = [not spec.shape and spec.column in metadata["ragged"] for spec in features]
        shapes = [None if ragged else shape for shape, ragged in zip(seen, is_ragged, strict=True)]
    records = iter(first.fitted_steps)
    steps = [with_records(s, next(records)) if isinstance(s, Step) else s for s in plan.preprocess.steps]
    return {
        "history": first.history,
        "feature_columns": as_given(features),
        "input_shapes": [shape and list(shape) for shape in shapes],
        "input_dtypes": [s.dtype if s.is_typed or not plan.preprocess.rest else None for s in features],
        "label_columns": labels or None,
        "preprocess": steps or None,
        # The functions may make far more of a row than its columns hold.
        "batch_size": plan.val_batch_size if plan.preprocess.rest else None,
        "_metadata": metadata,
    }


def _two_that_differ(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return two rows of labels, which differ in every column that any of these do."""
    first, second = rows[0], dict(rows[0])
    for row in rows:
        for name in (name for name in row if not is_lengths(name, row)):
            if not np.array_equal(row[name], first[name]):
                second |= {key: value for key, value in row.items() if key == name or is_lengths(key, [name])}
    return [first, second]
