"""Columns whose numbers mean nothing by themselves: codes need their categories, and times their unit.

A fit settles these once. Its checkpoints and its model record them, and later rows are read by that record.
"""

import base64
import contextlib
import dataclasses
import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from roundel._data.admit import problem_of
from roundel._data.casts import check_cast, is_integer
from roundel._data.encoding import CATEGORIES, NUMBERS, TEXT, TIMES, Encoding, kind_of, unit_of
from roundel._data.leaves import Kind, Leaf
from roundel._data.marks import is_declared
from roundel._data.profile import Profile
from roundel._data.schema import find
from roundel._data.shard import Shard, profiles_of, recode_shard
from roundel._data.spill import deserialize, serialize
from roundel._fit.plan import Plan
from roundel._fit.state import OtherFit
from roundel._fit.tensors import TensorSpec, check_schema


@dataclasses.dataclass(frozen=True)
class Settled:
    """What a fit's columns mean."""

    record: dict[str, Any]  # of the features and the labels, for checkpoints
    metadata: dict[str, Any]  # for the model: of the features, and within that of the labels
    suspects: Sequence[str]  # what the columns hold that can spoil a loss

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """A model may mask NaN on purpose, so its column is named only once training has failed."""
        try:
            yield
        except FloatingPointError as error:
            error.args = ("; ".join([str(error), *self.suspects]),)
            raise


def _leaves(specs: Sequence[TensorSpec], schema: pa.Schema) -> list[tuple[TensorSpec, Leaf, pa.Field]]:
    return [
        (spec, leaf, schema.field(schema.get_all_field_indices(leaf.path[0])[0]))
        for spec in specs
        for leaf in find(spec.column, schema)
    ]


def _gives_codes(leaf: Leaf, dtype: str) -> bool:
    return leaf.kind is Kind.CATEGORY and (leaf.values is None or is_integer(dtype))


def _kind_in(record: Mapping[str, Any], name: str) -> str:
    """Format 1 has no `kinds`."""
    known = CATEGORIES if name in record.get("categories", ()) else record.get("kinds", {}).get(name)
    return known or (TIMES if name in record.get("units", ()) else NUMBERS)


def settle(shard: Shard, plan: Plan) -> tuple[Shard, Settled]:
    """Return the shard whose loaders give the numbers that the model is to see. Collective."""
    plan = dataclasses.replace(plan, features=plan.plain(plan.features), labels=plan.plain(plan.labels))
    encoding = _afresh(shard.schema, plan)
    trained, is_warm = plan.start.encodings, plan.weights_from is not None
    modelled = _leaves([*plan.features, *plan.labels], shard.schema)
    names = [leaf.name for _, leaf, _ in modelled]
    features = [leaf.name for _, leaf, _ in _leaves(plan.features, shard.schema)]
    try:
        before = trained.get("columns", [])
        if not is_warm and before != names and sorted(before) == sorted(names):
            raise ValueError(f"the columns were in the order {before} in training, but now are in {names}")
        for spec, leaf, field in modelled:
            if leaf.name in before:
                encoding = _as_trained(encoding, trained, spec, leaf, field, is_warm)
        shard = recode_shard(shard, encoding)
        profiles = {".".join(path): profile for path, profile in profiles_of(shard).items()}
        categories = {
            name: _codes(name, profiles[name], encoding, trained, is_warm, name in features)
            for name, kind in encoding.kinds.items()
            if kind == CATEGORIES and profiles[name].dictionaries
        }
    except ValueError as error:
        raise (OtherFit if plan.resume_from else ValueError)(str(error)) from None
    encoding = dataclasses.replace(encoding, categories=categories)
    encoding.pin(profiles_of(shard))
    for spec, leaf, _ in _leaves(plan.features, shard.schema):
        if leaf.name in encoding.finite and leaf.name not in categories and spec.dtype.startswith("float"):
            # Lightning's batches keep their columns' types, so no loader would find this.
            check_cast(f"column {leaf.name!r}", Profile(magnitude=profiles[leaf.name].magnitude), spec.dtype)

    def described(names: list[str], keep: Any) -> dict[str, Any]:
        return {
            "columns": names,
            "kinds": {name: encoding.kinds[name] for name in names},
            "categories": {name: keep(categories[name]) for name in names if name in categories},
            "units": {name: encoding.units[name] for name in names if name in encoding.units},
        }

    suspects = [
        f"column {name!r} has {'NaN' if profile.nan else 'an infinite value'}"
        for name, profile in profiles.items()
        if name in encoding.kinds and (profile.nan or profile.infinite)
    ]
    labels = [leaf.name for _, leaf, _ in _leaves(plan.labels, shard.schema)]
    metadata = described(features, pa.Array.to_pylist) | {"labels": described(labels, pa.Array.to_pylist)}
    return shard, Settled(described(names, _to_text), metadata, suspects)


def _afresh(schema: pa.Schema, plan: Plan) -> Encoding:
    """A category of numbers gives its values, unless it is a feature with an integer dtype."""
    flag = [TensorSpec("validation", plan.validation)] if isinstance(plan.validation, str) else []
    kinds: dict[str, str] = {}
    units = {}
    for spec, leaf, field in _leaves([*plan.plain(plan.tensors), *flag], schema):
        is_coded = _gives_codes(leaf, spec.dtype if spec in plan.features else "")
        is_coded &= not (plan.preprocess.rest and spec in plan.features)  # a function gets the values
        if is_coded and spec not in plan.features and spec not in plan.labels:
            raise ValueError(f"{spec.key} needs numbers, but column {leaf.name!r} has categories of text")
        kind = CATEGORIES if is_coded else kind_of(leaf, field)
        if kinds.setdefault(leaf.name, kind) != kind:
            raise ValueError(
                f"column {leaf.name!r} is a category of numbers, and cannot give both its codes, for an "
                "integer in input_dtypes, and its values: use a copy of it for one of the two"
            )
        if not is_coded and (unit := unit_of(leaf)):
            units[leaf.name] = unit
    # A function may be there to mend such values.
    mended = plan.transformation or plan.preprocess.rest
    finite = () if mended else {leaf.name for _, leaf, _ in _leaves(plan.plain(plan.tensors), schema)}
    return Encoding(kinds, {}, units, finite)


def _as_trained(
    fresh: Encoding, trained: Mapping[str, Any], spec: TensorSpec, leaf: Leaf, field: pa.Field, is_warm: bool
) -> Encoding:
    """Read one leaf as a checkpoint did. A warm start does so only if the column is of the same kind."""
    name, was, now = leaf.name, _kind_in(trained, leaf.name), fresh.kinds[leaf.name]
    if "kinds" not in trained and (was, now) == (NUMBERS, TEXT):
        return fresh
    if is_warm and was != CATEGORIES and now == CATEGORIES:
        return fresh
    if is_warm and was == CATEGORIES and now not in (CATEGORIES, TEXT) and not is_integer(spec.dtype):
        return fresh
    stored = trained.get("categories", {}).get(name)
    kept = Encoding(
        {**fresh.kinds, name: was},
        {**fresh.categories, **({name: _from_text(stored)} if isinstance(stored, str) else {})},
        {
            key: unit
            for key, unit in {**fresh.units, name: trained.get("units", {}).get(name)}.items()
            if unit
        },
        fresh.finite,
    )
    try:
        kept.change(leaf, field)
    except ValueError:
        if is_warm:
            return fresh
        raise
    return (
        dataclasses.replace(kept, kinds={**kept.kinds, name: kind_of(leaf, field)}) if was == TIMES else kept
    )


def _codes(
    name: str,
    profile: Profile,
    encoding: Encoding,
    trained: Mapping[str, Any],
    is_warm: bool,
    is_feature: bool,
) -> pa.Array:
    """The categories of training keep their codes, and new ones follow."""
    now = profile.categories()
    if (known := encoding.categories.get(name)) is not None:
        new = now.filter(pc.invert(pc.is_in(now, value_set=known)))
        if is_warm and len(new) and not is_feature:
            return now  # Other classes for the same outputs.
        return pa.concat_arrays([known, new.cast(known.type)])
    if name not in trained.get("categories", ()):
        return now
    count, digest = trained["categories"][name]  # Format 1, whose codes went by first appearance.
    for order in (now, profile.as_seen()):
        if hashlib.sha256(repr(list(map(str, order[:count].to_pylist()))).encode()).hexdigest() == digest:
            return order
    if is_warm:
        return now
    raise ValueError(
        f"column {name!r} had other categories in training, so its codes have changed: "
        f"its first {count} categories must be the same, in the same order"
    )


def _to_text(values: pa.Array) -> str:
    return base64.b64encode(serialize(pa.record_batch([values], ["categories"]))).decode()


def _from_text(text: str) -> pa.Array:
    values = deserialize(pa.py_buffer(base64.b64decode(text))).column(0)
    values.validate(full=True)
    return values


def for_transform(
    schema: pa.Schema,
    specs: Sequence[TensorSpec],
    metadata: Mapping[str, Any] | None,
    transformed: bool = False,
    plain: Collection[str] = (),
) -> Encoding:
    """Check a frame to predict on, and return how to read its features.

    `metadata` is the fit's, if the model came from one. It says nothing of the `plain` columns.
    With `transformed`, a function stands between the columns and the model.
    """
    leaves = _leaves(specs, schema)
    record = metadata if metadata and "categories" in metadata else None
    before = (record or {}).get("columns", [])
    now = [leaf.name for _, leaf, _ in leaves]
    if record and len(before) > len(now):  # Keras reads its text by itself.
        before = [name for name in before if _kind_in(record, name) != TEXT]
    # Columns may have been renamed since.
    renamed = {
        new: old for new, old in zip(now, before, strict=False) if new not in before and old not in now
    }
    kinds, categories, units = {}, {}, {}
    for spec, leaf, field in leaves:
        name = renamed.get(leaf.name, leaf.name)
        if record is None or spec.column in plain:
            if _gives_codes(leaf, spec.dtype) and not is_declared(leaf, field):
                raise ValueError(
                    f"column {leaf.name!r} is categorical, and the model has no record of its codes: "
                    "give the codes themselves, or a pandas category or a Polars enum with all the categories"
                )
            continue
        is_unrecorded_text = "kinds" not in record and leaf.is_string
        was = _kind_in(record, name)
        kinds[leaf.name] = TEXT if is_unrecorded_text and was == NUMBERS else was
        if was == CATEGORIES:
            categories[leaf.name] = pa.array(record["categories"][name])
        elif name in record.get("units", ()):
            units[leaf.name] = record["units"][name]
    check_schema(schema, specs, transformed, coded=categories)
    encoding = Encoding(kinds, categories, units, () if transformed else frozenset(now))
    for _, leaf, field in leaves:
        if not problem_of(field):
            encoding.change(leaf, field)
    return encoding
