"""The manual's pages, and the programs that their Python samples make.

A comment on the line above a sample says how it is started:

    <!-- run: roundel run -np 2 python train.py -->
    <!-- not run: it needs a GPU -->

Without one it is `python train.py`. A page's samples that have the same command are one program, in order.
A line such as `print(1 + 1)  # 2` must print what its comment says.
"""

import dataclasses
import functools
import itertools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

from support import forked_workers, keras_workers

ROOT = Path(__file__).parents[3]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]

# These need more than local processes. The last two run in the oldest environment.
ON_SPARK = ["README.md", "docs/spark.md"]
ON_RAY, ON_RAYDP, ON_VINEYARD = "docs/ray.md", "docs/raydp.md", "docs/vineyard.md"

PLAIN = "python train.py"


@dataclasses.dataclass(frozen=True)
class Sample:
    place: str
    language: str
    code: str
    command: str | None  # None if it is not run


@functools.cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def samples_of(page, language=None):
    found = []
    for before, token in itertools.pairwise(tokens_of(page)):
        if token.type in ("fence", "code_block") and language in (None, token.info):
            place = f"{page}:{token.map[0] + 1}"
            command = _command_in(before.content, place) if before.type == "html_block" else PLAIN
            found.append(Sample(place, token.info, token.content, command))
    return found


def programs_of(page):
    """Return each command's program, in the order in which the page begins them."""
    programs = {}
    for sample in samples_of(page, "python"):
        if sample.command is not None:
            programs[sample.command] = programs.get(sample.command, "") + f"# {sample.place}\n{sample.code}\n"
    return programs


def run_page(page, folder, warm=True, **variables):
    programs = programs_of(page)
    assert programs
    for command, program in programs.items():
        (folder / "train.py").write_text(program)
        _run(shlex.split(command), program, folder, warm, variables)


def run_in_one_process(pages, folder, warm=True):
    """Each page has globals of its own, but they share what is slow to start."""
    programs = {}
    for page in pages:
        ((command, program),) = programs_of(page).items()
        assert command == PLAIN
        programs[folder / f"{Path(page).stem}_page.py"] = program
    for path, program in programs.items():
        path.write_text(program)
    each = "import runpy, sys; [runpy.run_path(path, run_name='__main__') for path in sys.argv[1:]]"
    _run(["python", "-c", each, *programs], "".join(programs.values()), folder, warm, {})


def _command_in(comment, place):
    marker = re.fullmatch(r"<!-- (run|not run): (\S.*) -->\n", comment)
    assert marker, f"{place}: the comment must be `run: COMMAND` or `not run: REASON`"
    return marker[2] if marker[1] == "run" else None


def _warm_python(program):
    if "keras" in program:
        return forked_workers.python(forked_workers.KERAS, absent=keras_workers.OTHER)
    if "lightning" in program:
        return forked_workers.python(forked_workers.LIGHTNING)
    return forked_workers.python(forked_workers.SPARK if "pyspark" in program else forked_workers.TORCH)


def _run(command, program, folder, warm, variables):
    warm = warm and not re.search("^import (tensorflow|jax)", program, re.MULTILINE)
    python, scripts = _warm_python(program) if warm else sys.executable, os.path.dirname(sys.executable)
    path = os.pathsep.join([os.path.dirname(python), scripts, os.environ["PATH"]])
    env = os.environ | {"PATH": path, "PYSPARK_PYTHON": python} | variables
    if command[0] != "python":
        command = [python, os.path.join(scripts, command[0]), *command[1:]]
    ran = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True)
    print(ran.stdout)
    assert ran.returncode == 0, f"{command} failed; its program is in {folder}"
    # Ranks may write into each other's lines, so whole lines are not compared.
    promised = re.findall(r"^ *print\(.*\)  # (.+)$", program, re.MULTILINE)
    missing = [text for text in promised if text not in ran.stdout]
    assert not missing, f"{command} did not print {missing}"
