"""The generated regions of the performance page. They are the only store of figures, for the plots too."""

import itertools
import re

from harness import ROOT

PAGE = ROOT / "docs" / "performance.md"
_VERDICTS = ("Target", "Promise")


def _find(page: str, name: str) -> re.Match[str]:
    opening = f"<!-- table: {name} -->"
    # A region holds no marker, so one that lost its end cannot swallow the next.
    found = list(re.finditer(rf"{re.escape(opening)}\n((?:(?!<!-- table:).)*?)<!-- end -->", page, re.DOTALL))
    if len(found) != 1:
        raise ValueError(f"the page must have one {opening} with its <!-- end -->, but has {len(found)}")
    return found[0]


def region(page: str, name: str) -> str:
    return _find(page, name)[1]


def with_region(page: str, name: str, markdown: str, note: str = "") -> str:
    if not markdown.strip():
        raise ValueError(f"{name} printed nothing")
    start, end = _find(page, name).span(1)
    text = f"{markdown.strip()}\n\n{note}".strip()
    return f"{page[:start]}\n{text}\n\n{page[end:]}"


def without_targets(markdown: str) -> str:
    """Return what a benchmark has printed, less the columns that judge it."""
    lines, kept = [], list[bool]()
    for line in markdown.splitlines():
        if not line.startswith("|"):
            kept = []
        else:
            cells = [cell.strip() for cell in line.strip()[1:-1].split("|")]
            kept = kept or [cell not in _VERDICTS for cell in cells]
            line = f"| {' | '.join(itertools.compress(cells, kept))} |"
        lines.append(line)
    return "\n".join(lines)


def tables(markdown: str) -> list[list[dict[str, str]]]:
    """Return each table's rows, as cells by their heading."""
    found = []
    for is_table, lines in itertools.groupby(markdown.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            header, _, *rows = ([cell.strip() for cell in line.strip()[1:-1].split("|")] for line in lines)
            found.append([dict(zip(header, row, strict=True)) for row in rows])
    return found


def number(cell: str) -> float | None:
    """Return the figure that the cell starts with, if any."""
    found = re.match(r"\d[\d,]*(\.\d+)?", cell)
    return float(found[0].replace(",", "")) if found else None


def absences(markdown: str) -> list[str]:
    return re.findall(r"^.+ is absent: .+$", markdown, re.MULTILINE)
