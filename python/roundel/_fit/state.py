"""What every checkpoint records, whatever the framework."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from roundel._fit.epochs import Place

FORMAT = 2
_OF_ONE_FIT = ("id", "history", "finished", "output_sizes", "changed_features")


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
class FitState:
    """How far a run has come, over all its fits. The defaults are also what format 1 leaves out."""

    seed: int
    epochs: int = 0  # those finished
    place: Place = Place()  # in the training rows
    epoch_step: int = 0  # the steps taken in the epoch after those
    validated: int | None = None  # the steps taken in the validation rows, if an epoch takes only some
    ranks: int = 0
    threads: int = 0  # of each process, with virtual workers: their number decides the last bits
    encodings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # see encodings.py
    identity: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what all its fits must share
    format: int = FORMAT

    # What one call of `fit` needs to go on after an interruption. Once it has finished, later ones ignore it.
    id: str = ""
    history: Sequence[dict[str, Any]] = ()
    finished: bool = False
    output_sizes: list[int] | None = None
    changed_features: Sequence[str] = ()  # by transformation_fn, on any rank

    def taken_over_by(self, new: "FitState") -> "FitState":
        """Return where another call of `fit` starts, which would otherwise start from `new`."""
        names = _OF_ONE_FIT if self.finished else ("id",)
        threads = self.threads or new.threads
        return dataclasses.replace(self, threads=threads, **{name: getattr(new, name) for name in names})

    def check_identity(self, now: Mapping[str, Any]) -> None:
        """Raise `OtherFit` if any of these values differs from the run's. Format 1 has none."""
        for name, value in json.loads(json.dumps(now)).items():
            if name in self.identity:
                for difference in _differences(name, self.identity[name], value):
                    raise OtherFit(difference)

    def to_json(self) -> str:
        record = {name: value for name, value in vars(self).items() if name != "place"}
        fit = {name: record.pop(name) for name in _OF_ONE_FIT}
        history = past if isinstance(past := fit.pop("history"), History) else History(past)
        start = json.dumps(record | self.place._asdict() | {"fit": fit}).removesuffix("}}")
        return f'{start}, "history": [{history.text}]}}}}'

    @classmethod
    def from_json(cls, text: str) -> "FitState":
        record = json.loads(text)
        if record["format"] > FORMAT:
            raise ValueError(
                f"it has format {record['format']}, and this release of Roundel reads up to format {FORMAT}"
            )
        place = Place(**{name: record.pop(name) for name in Place._fields if name in record})
        fit = record.pop("fit", {"finished": True})
        return cls(**record, **fit, place=place)


def _differences(path: str, was: Any, now: Any) -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _differences(f"{path}[{key!r}]", was.get(key), now.get(key))
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now) and dict in map(type, was):
        for i, pair in enumerate(zip(was, now, strict=True)):
            yield from _differences(path if len(was) == 1 else f"{path}[{i}]", *pair)
    elif was != now and json.dumps(was) != json.dumps(now):  # 1 is 1.0, and NaN is NaN
        yield f"{path} was {was!r}, and is now {now!r}"
