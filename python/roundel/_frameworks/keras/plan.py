"""The batches of a Keras model, which are NumPy arrays on either backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import pyarrow as pa

from roundel._fit.plan import Plan
from roundel._fit.tensors import check_schema, conversion
from roundel._frameworks.keras import text
from roundel._frameworks.keras.backend_choice import Choice


@dataclasses.dataclass(frozen=True, kw_only=True)
class KerasPlan(Plan):
    choice: Choice

    @classmethod
    def of(cls, plan: Plan, choice: Choice) -> "KerasPlan":
        dtype = "float64" if keras.config.floatx() == "float64" else "float32"
        labels = [
            s if s.is_typed or s.dtype == "int64" else dataclasses.replace(s, dtype=dtype)
            for s in plan.labels
        ]
        plan = dataclasses.replace(plan, labels=labels, format="numpy")
        if text.is_among(plan.features) and not plan.has_functions:
            plan = dataclasses.replace(plan, transformation=text.unchanged)
        return cls(**vars(plan), choice=choice)

    def check_schema(self, schema: pa.Schema) -> None:
        if self.transformation is text.unchanged:  # which the shared checks take to excuse any type
            text.check(schema, self.tensors)
            check_schema(schema, self.plain(text.numeric(self.tensors)))
        super().check_schema(schema)

    def loader_keywords(self) -> dict[str, Any]:
        if not text.is_among(self.features):
            return super().loader_keywords()
        keywords = conversion(
            self.tensors, None if self.transformation is text.unchanged else self.transformation
        )
        numbers = conversion(text.numeric(self.tensors))
        own = {"dtypes": numbers["dtypes"], "shapes": numbers["shapes"], "transform": text.unchanged}
        return keywords | own | {"format": "numpy"}

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickling transformation_fn may import Keras.
        make: Callable[[], KerasPlan] = functools.partial(KerasPlan, **vars(self))
        return self.choice.reduction(make)
