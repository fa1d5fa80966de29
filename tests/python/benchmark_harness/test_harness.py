"""The benchmarks' arithmetic, and their rewriting of the performance page."""

from pathlib import Path

import pytest

PAGE = "Intro\n<!-- table: a -->\nold\n<!-- end -->\nProse\n<!-- table: ab -->\n<!-- end -->\n"


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    import harness.page
    import harness.tables
    import harness.turns

    return harness


def test_only_the_named_region_is_rewritten(harness):
    written = harness.page.with_region(PAGE, "a", "new \\1\n\n")
    assert written == PAGE.replace("old\n", "\nnew \\1\n\n")
    assert harness.page.with_region(written, "a", "new \\1") == written
    assert harness.page.with_region(PAGE, "ab", "x") == PAGE.replace("ab -->\n", "ab -->\n\nx\n\n")
    assert harness.page.with_region(PAGE, "a", "x\n\n", "Note") == PAGE.replace("old\n", "\nx\n\nNote\n\n")


@pytest.mark.parametrize("page", ["", PAGE + PAGE, PAGE.replace("<!-- end -->", "", 1)])
def test_a_missing_repeated_or_unclosed_marker_is_refused(harness, page):
    with pytest.raises(ValueError, match="must have one <!-- table: a -->"):
        harness.page.with_region(page, "a", "new")


def test_empty_output_does_not_erase_a_table(harness):
    with pytest.raises(ValueError, match="a printed nothing"):
        harness.page.with_region(PAGE, "a", "\n", "Note")


@pytest.mark.parametrize(
    ("dividend", "relation", "cells"),
    [
        (3, "at least", ["1.50x", "at least 1.5x, met"]),
        (2.999, "at least", ["1.50x", "at least 1.5x, MISSED"]),
        (3, "at most", ["1.50x", "at most 1.5x, met"]),
        (3.1, "at most", ["1.55x", "at most 1.5x, MISSED"]),
        (3, "under", ["1.50x", "under 1.5x, MISSED"]),
        (None, "at least", ["absent", "at least 1.5x, not measured"]),
    ],
)
def test_a_target_is_judged_on_the_unrounded_ratio(harness, dividend, relation, cells):
    assert harness.tables.judged(dividend, 2, harness.tables.Target(relation, 1.5)) == cells


def test_the_plots_read_back_what_a_benchmark_prints(harness, capsys):
    tables = harness.tables
    tables.print_table(["Size", "µs", "Target"], [["4 B", tables.micros(0.0123456), ""]], "Caption")
    tables.print_table(["Peer"], [[tables.micros(None)]])
    ((first,), (second,)) = harness.page.tables(capsys.readouterr().out)
    assert first == {"Size": "4 B", "µs": "12,346", "Target": ""}
    assert [harness.page.number(first["µs"]), harness.page.number(second["Peer"])] == [12346, None]


def test_the_page_gets_no_verdicts(harness):
    printed = "Caption\n\n| A | Target | B |\n| --- | --- | --- |\n| 1 | met | 2 |\n\n| C | D |\n| 3 |  |"
    expected = "Caption\n\n| A | B |\n| --- | --- |\n| 1 | 2 |\n\n| C | D |\n| 3 |  |"
    assert harness.page.without_targets(printed) == expected


def test_contenders_rotate_and_heats_do_not_count(harness):
    order = []

    def turn(name, *times):
        left = iter(times)
        return lambda: order.append(name) or next(left)

    contenders = {
        "one": {"only": turn("a", 5, 7)},
        "two": {"slow": turn("slow", 9), "quick": turn("b", 1, 2, 4)},
        "absent": {},
    }
    assert harness.turns.race(contenders, turns=2, heats=1) == {"one": 6, "two": 3}
    assert order == ["slow", "b", "a", "b", "b", "a"]
