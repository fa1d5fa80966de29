"""What a user can say about files: how to reach them, and how CSV is written."""

import codecs
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Csv:
    """CSV files with stated options. It goes wherever a path does, and what is left out is worked out.

    Args:
        path: A path, folder, glob or fsspec URL, or a list of them.
        delimiter: The character between values.
        encoding: Such as "cp1252". By default UTF-8, or what a byte-order mark says.
        header_line: The line that has the names, from 1. With 0 the columns are `column_1` and so on.
        decimal: "." or ",".
        thousands: A further mark between thousands, such as " ".
        date_format: How dates are written, as `strptime` takes it, such as "%d/%m/%y".
        text: Columns that stay text whatever they hold, such as postal codes.
        totals: Whether a last row that is labelled as a total is left out.
    """

    path: Any
    _: KW_ONLY
    delimiter: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    decimal: str | None = None
    thousands: str = ""
    date_format: str | None = None
    text: Sequence[str] = ()
    totals: bool | None = None

    def __post_init__(self) -> None:
        codecs.lookup(self.encoding or "utf-8")
        for name, (holds, wanted) in {
            "delimiter": (len((self.delimiter or ",").encode()) == 1, "one ASCII character"),
            "header_line": (self.header_line in (None, *range(500)), "a line from 0 to 499"),
            "decimal": (self.decimal in (None, ".", ","), "'.' or ','"),
            "thousands": (len(self.thousands) <= 1 and self.thousands != self.decimal, "one other character"),
            "text": (not isinstance(self.text, str), "a list of columns"),
        }.items():
            if not holds:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")
        if self.thousands in (".", ","):
            object.__setattr__(self, "decimal", ".,".replace(self.thousands, ""))


@dataclass(frozen=True)
class Located:
    """Whatever `is_path`, with its `storage_options`."""

    path: Any
    options: Mapping[str, Any] = field(repr=False)


def is_path(data: object) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and all(isinstance(item, str | os.PathLike) for item in data)
    return isinstance(data, str | os.PathLike | Csv | Located)


def located(data: Any, storage_options: Mapping[str, Any] | None) -> Any:
    """Anything but a path has its own way to its rows."""
    if not isinstance(storage_options, Mapping | None):
        raise ValueError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    return Located(data, storage_options) if storage_options and is_path(data) else data
