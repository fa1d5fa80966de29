"""What the manual says outside its programs: links, commands, and the API reference."""

import collections
import importlib.metadata
import itertools
import re
import runpy
import shlex
import urllib.parse

import pytest

from manual.pages import PAGES, ROOT, inline_tokens_of, samples_of, tokens_of
from roundel._cli.flags import make_parser

pytestmark = pytest.mark.newest


def anchors_of(page):
    """Return the headings' anchors, as GitHub makes them."""
    seen, anchors = collections.Counter(), set()
    for opening, heading in itertools.pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return anchors


def links_of(page):
    """Yield each relative link, with its file and its anchor."""
    for token in inline_tokens_of(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not (url := urllib.parse.urlsplit(link)).scheme:
            yield link, ((ROOT / page).parent / url.path).resolve() if url.path else ROOT / page, url.fragment


def commands(pattern):
    """Return the lines of shell samples and the code spans that match."""
    found = []
    for page in PAGES:
        found += [line for sample in samples_of(page, "sh") for line in sample.code.splitlines()]
        found += [token.content for token in inline_tokens_of(page) if token.type == "code_inline"]
    return [shlex.split(line, comments=True) for line in found if re.match(pattern, line)]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    broken = [
        link
        for link, file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert {ROOT / page for page in PAGES[1:]} <= {file for _, file, _ in links_of("README.md")}


def test_launch_commands_pass_the_real_parser():
    launches = commands(r"(roundel run|horovodrun) ")
    assert len(launches) > 3
    for words in launches:
        flags = make_parser(shlex.join(words)).parse_args(words[2 if words[0] == "roundel" else 1 :])
        assert flags.num_proc and flags.command, words


def test_the_flags_in_the_manual_are_those_of_the_parser():
    pages = [f"docs/{name}.md" for name in ("launching", "elastic", "migration")]
    spans = [token for page in pages for token in inline_tokens_of(page)]
    named = {span.content.split()[0] for span in spans if span.type == "code_inline"}
    patterns = [name.replace("*", ".*") for name in named if name.startswith("-")]
    parser = make_parser("roundel run")
    accepted = parser._option_string_actions
    assert [each for each in patterns if not any(re.fullmatch(each, flag) for flag in accepted)] == []
    shown = re.findall(r"^  (-[\w-]+)", parser.format_help(), re.MULTILINE)
    assert [flag for flag in shown if not any(re.fullmatch(each, flag) for each in patterns)] == ["-h"]


def test_make_targets_and_extras_exist():
    targets = re.findall(r"^\w[\w -]*(?=:)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    named = {word for words in commands("make ") for word in words[1:] if "=" not in word}
    assert {"demo", "test"} <= named <= set(" ".join(targets).split())

    extras = importlib.metadata.metadata("roundel").get_all("Provides-Extra")
    listed = [each for words in commands("pip install ") for each in re.findall(r"\[(.+?)]", " ".join(words))]
    assert set(",".join(listed).split(",")) <= set(extras)


def test_the_api_reference_is_complete_and_current():
    reference = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))["Reference"]()
    assert reference.undocumented == []
    assert (ROOT / "docs" / "api.md").read_text() == reference.text, "run `make docs`"
