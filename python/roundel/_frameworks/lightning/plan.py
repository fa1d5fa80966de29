"""The batches of a `LightningModule`: dicts by column name, in the columns' own types and shapes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from roundel._fit.plan import Plan


@dataclasses.dataclass(frozen=True)
class ColumnPlan(Plan):
    casts_features: bool = False  # whether `input_dtypes` was given
    removed_fields: Sequence[str] = ()

    def loader_keywords(self) -> dict[str, Any]:
        columns = list(dict.fromkeys(spec.column for spec in self.tensors))
        keywords: dict[str, Any] = {
            "dtypes": {spec.column: spec.dtype for spec in self.features if self.casts_features},
            "shapes": {spec.column: spec.shape for spec in self.labels if spec.shape},
        }
        if self.transformation is not None:
            return keywords | {"columns": columns, "row_transform": self._transform_row}
        return keywords | {"columns": {name: name for name in columns if name not in self.removed_fields}}

    def _transform_row(self, row: dict[str, Any]) -> dict[str, Any]:
        assert self.transformation is not None
        if not isinstance(result := self.transformation(row), Mapping):
            raise ValueError(f"transformation_fn must return a dict, not {type(result).__name__}")
        return {name: value for name, value in result.items() if name not in self.removed_fields}
