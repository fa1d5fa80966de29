"""The batches of a `LightningModule`, which has its columns by name and in their own types."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from roundel._fit.plan import Plan
from roundel._fit.tensors import TensorSpec, conversion


@dataclasses.dataclass(frozen=True)
class ColumnPlan(Plan):
    removed_fields: Sequence[str] = ()

    def batch_specs(self) -> list[TensorSpec]:
        """What has a keyword, a fitted step or a given dtype is cast. Labels and keywords are shaped."""

        def in_batch(spec: TensorSpec, is_shaped: bool) -> TensorSpec:
            is_cast = spec.is_typed or spec.keyword or spec.column in self.preprocess.columns
            shape = spec.shape if is_shaped else None
            return dataclasses.replace(spec, key=spec.name, dtype=spec.dtype if is_cast else "", shape=shape)

        return [in_batch(spec, spec in self.labels or bool(spec.keyword)) for spec in self.tensors]

    def loader_keywords(self) -> dict[str, Any]:
        specs = [
            spec for spec in self.batch_specs() if self.transformation or spec.key not in self.removed_fields
        ]
        keywords = conversion(specs)
        if self.transformation is None:
            return keywords
        return keywords | {"columns": list(keywords["columns"]), "row_transform": self._transform_row}

    def _transform_row(self, row: dict[str, Any]) -> dict[str, Any]:
        assert self.transformation is not None
        if not isinstance(result := self.transformation(row), Mapping):
            raise ValueError(f"transformation_fn must return a dict, not {type(result).__name__}")
        return {name: value for name, value in result.items() if name not in self.removed_fields}
