"""What every checkpoint records, whatever the framework."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from roundel._estimator.passes import Place

FORMAT = 2


class OtherFit(Exception):
    """The checkpoint belongs to another fit than this one. The message says how they differ."""


class History(list[dict[str, Any]]):
    """Every checkpoint has all the epochs so far, so each is turned into JSON only once."""

    def __init__(self, entries: Sequence[dict[str, Any]] = ()) -> None:
        self.text = ""
        self.catch_up(entries)

    def catch_up(self, entries: Sequence[dict[str, Any]]) -> "History":
        for entry in entries[len(self) :]:
            self.text += ", " * bool(self) + json.dumps(entry)
            self.append(entry)
        return self


@dataclasses.dataclass(frozen=True)
class FitSoFar:
    """What a fit needs to go on after an interruption. Once it has finished, later fits ignore it."""

    id: str = ""  # of one call of `fit`
    history: Sequence[dict[str, Any]] = ()
    finished: bool = False
    output_sizes: list[int] | None = None
    changed_features: Sequence[str] = ()  # by transformation_fn, on any rank


@dataclasses.dataclass(frozen=True)
class Position:
    """How far a run has come, over all its fits."""

    seed: int
    epochs: int = 0  # those finished
    place: Place = Place()  # in the training rows
    epoch_step: int = 0  # the steps taken in the epoch after those
    ranks: int = 0
    encodings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see encodings.py
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what all its fits must share
    fit: FitSoFar = FitSoFar()
    format: int = FORMAT

    def check_identity(self, now: Mapping[str, Any]) -> None:
        """Raise `OtherFit` if any of these parts differs from the run's. Format 1 has none."""
        for name, value in json.loads(json.dumps(now)).items():
            if name in self.identity:
                for difference in _differences(name, self.identity[name], value):
                    raise OtherFit(difference)

    def to_json(self) -> str:
        record = {name: value for name, value in vars(self).items() if name not in ("fit", "place")}
        fit = {name: value for name, value in vars(self.fit).items() if name != "history"}
        history = self.fit.history if isinstance(self.fit.history, History) else History(self.fit.history)
        start = json.dumps(record | self.place._asdict() | {"fit": fit}).removesuffix("}}")
        return f'{start}, "history": [{history.text}]}}}}'

    @classmethod
    def from_json(cls, text: str) -> "Position":
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise ValueError(
                f"it has format {record['format']}, and this release of Roundel reads up to format {FORMAT}"
            )
        return cls(
            seed=int(record["seed"]),
            epochs=int(record["epochs"]),
            place=Place(**{name: record[name] for name in Place._fields if name in record}),
            epoch_step=int(record.get("epoch_step", 0)),
            ranks=int(record.get("ranks", 0)),
            encodings=dict(record.get("encodings", {})),
            identity=dict(record.get("identity", {})),
            fit=FitSoFar(**record.get("fit", {"finished": True})),
            format=record["format"],
        )


def _differences(path: str, was: Any, now: Any) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _differences(f"{path}[{key!r}]", was.get(key), now.get(key))
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now) and dict in map(type, was):
        for i, pair in enumerate(zip(was, now, strict=True)):
            yield from _differences(path if len(was) == 1 else f"{path}[{i}]", *pair)
    elif was != now and json.dumps(was) != json.dumps(now):  # 1 is 1.0, and NaN is NaN
        yield f"{path} was {was!r}, and is now {now!r}"
