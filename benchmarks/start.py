"""Time a second local fit of 100 rows, beside a new Python's import of torch, pandas and Roundel."""

import subprocess
import sys

import pandas as pd

from harness.program import flags
from harness.tables import Target, figure, judged, print_table
from harness.taxi import COLUMNS, fit_roundel, make_rows
from harness.turns import medians, take_turns, timed

TARGET = Target("at most", 0.4)
IMPORT = [sys.executable, "-c", "import os, pandas, roundel, torch; os._exit(0)"]


def main() -> None:
    options = flags(__doc__, turns=(7, 1)).parse_args()
    df = pd.DataFrame(make_rows(100), columns=COLUMNS)
    fit = timed(lambda: fit_roundel(df, epochs=1))
    first = fit()
    contenders = {"import": timed(lambda: subprocess.run(IMPORT, check=True)), "fit": fit}
    importing, later = medians(take_turns(contenders, options.turns)).values()
    print_table(
        ["The import, s", "The first fit, s", "A later fit, s", "Of the import", "Target"],
        [[figure(importing), figure(first), figure(later), *judged(later, importing, TARGET)]],
        f"Medians of {options.turns} turns.",
    )


if __name__ == "__main__":
    main()
