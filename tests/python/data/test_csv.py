"""CSV as people really save it: the same batches as from a clean file, or a message."""

import csv
import datetime as dt
import gzip
import io
import random
import re

import numpy as np
import pyarrow as pa
import pytest

from roundel import Csv, Shard
from support.shards import as_lists, whole

pytestmark = pytest.mark.oldest

CLEAN = 'id,price,city\n1,1234.5,Zürich\n2,-0.25,"Paris, FR"\n3,7,Oslo\n'
EUROPEAN = "id;price;city\n1;1234,5;Zürich\n2;-0,25;Paris, FR\n3;7;Oslo\n"
TABS = EUROPEAN.replace(";", "\t").replace(",5", ".5").replace(",2", ".2")
EXPECTED = {"id": [1, 2, 3], "price": [1234.5, -0.25, 7], "city": ["Zürich", "Paris, FR", "Oslo"]}

SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs": TABS,
    "pipes": TABS.replace("\t", "|"),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces and a true minus": EUROPEAN.replace("1234", "1\u00a0234").replace("-", "\u2212"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": TABS.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "title": "Sales, by city\n\n" + CLEAN,
    "title padded by a spreadsheet": "Sales, 2024;;\nExported;2024-01-01;\n;;\n" + EUROPEAN,
    "separator hint": "sep=;\n" + EUROPEAN,
    "blank rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n,\n\n",
    "padded and cased names": CLEAN.replace("id,price,city", " ID ,Price,CITY "),
    "spaces after commas": re.sub(r",(?! )", ", ", CLEAN),
    "delimiter at the end of every line": CLEAN.replace("\n", ",\n"),
    "plus signs": CLEAN.replace("\n1,", "\n+1,+"),
}


def save(tmp_path, content, name="t.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_variant_gives_the_batches_of_the_clean_file(tmp_path, content):
    shard = Shard(save(tmp_path, content))
    batch = whole(shard, list(EXPECTED), transform=dict)
    assert as_lists(batch) == EXPECTED
    assert (batch["id"].dtype, batch["price"].dtype, len(shard.schema)) == (np.int64, np.float64, 3)


def test_all_the_variants_can_share_a_folder(tmp_path):
    for number, content in enumerate(SAME.values()):
        save(tmp_path, content, f"{number}.csv")
    save(tmp_path, gzip.compress(CLEAN.encode()), "packed.CSV.gz")
    save(tmp_path, "", "empty partition.csv")
    table = Shard(tmp_path, columns=["Price", "id"]).to_arrow()
    assert table.to_pydict() == {
        "Price": EXPECTED["price"] * (len(SAME) + 1),
        "id": [1, 2, 3] * (len(SAME) + 1),
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "Weight, kg;Height, m\n70,5;1,8\n61,25;1,75\n",
            {"Weight, kg": [70.5, 61.25], "Height, m": [1.8, 1.75]},
        ),
        ("a;b\n1,234;0,5\n", {"a": [1.234], "b": [0.5]}),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}),
        ('a,b\n"1,234",0.5\n', {"a": [1234], "b": [0.5]}),
        ("a,b\n1.234,1\n", {"a": [1.234], "b": [1]}),
        ("a\n1,5\n2,25\n", {"a": [1.5, 2.25]}),
        (",a\n0,5\n1,6\n", {"column_1": [0, 1], "a": [5, 6]}),
        ("a,b,\n1,2,3\n4,5,6\n", {"a": [1, 4], "b": [2, 5], "column_3": [3, 6]}),
        ("id,2023,2024\n1,2,3\n", {"id": [1], "2023": [2], "2024": [3]}),
        ("a,b\n,x\n,\nNA,NA\n1,\n", {"a": [None, None, 1], "b": ["x", "NA", ""]}),
        (f"a,b\n{2**53 + 1},{2**64 - 1}\n,1\n", {"a": [2**53 + 1, None], "b": [2**64 - 1, 1]}),
        ('a,b\n1,5" nail\n2," two\nlines "\n', {"a": [1, 2], "b": ['5" nail', " two\nlines "]}),
        ('a\n1\n""\n \n\n2\n', {"a": [1, None, 2]}),
        ("Title\n\na\n1\n2\n", {"a": [1, 2]}),
        ("a\n\nNA\n2\n", {"a": [None, 2]}),
        ("Report;2024\n\nx;y\n1,5;2\n", {"x": [1.5], "y": [2]}),
        ("# made by hand, in May\na,b\n1,2\n", {"a": [1], "b": [2]}),
        ("a,b,\nx,y,\nz,w,q\n", {"a": ["x", "z"], "b": ["y", "w"], "column_3": ["", "q"]}),
        ('a,b\n"two\nlines",x\n7,y\n', {"a": ["two\nlines", "7"], "b": ["x", "y"]}),
        ("a,b\r\r\nu,x\r\r\nv,y\r\r\n7,z\r\r\n", {"a": ["u", "v", "7"], "b": ["x", "y", "z"]}),
        ("a,b\n#u,x\n#v,y\n7,z\n", {"a": ["#u", "#v", "7"], "b": ["x", "y", "z"]}),
        ("a,b\nNAN,1\n-nan,2\n0.5,3\n", {"a": [None, None, 0.5], "b": [1, 2, 3]}),
        ("day,a\n45292,1\n45293.5,2\n", {"day": [45292, 45293.5], "a": [1, 2]}),
        ("text\nhello, world\nbye, now\n", {"text": ["hello, world", "bye, now"]}),
        ("genres\nAction|Comedy\nDrama|War\n", {"genres": ["Action|Comedy", "Drama|War"]}),
        ("Our people\nname,city\nann,rome\n", {"name": ["ann"], "city": ["rome"]}),
        ("a,b\n101 202 303,1\n404 505,0\n", {"a": ["101 202 303", "404 505"], "b": [1, 0]}),
        ("land,2020,2021\nFR,1.5,2\n", {"land": ["FR"], "2020": [1.5], "2021": [2]}),
        ("a\tb\n1.234\t2.468.000\n", {"a": [1234], "b": [2468000]}),
        ("n,a\nShell,1.5\nTotal,1.6\n", {"n": ["Shell", "Total"], "a": [1.5, 1.6]}),
        (
            "n,a,b\nTotalEnergies,1,0.1\ny,2,0.2\nTotal (2),3,0.3\n,,\n",
            {"n": ["TotalEnergies", "y"], "a": [1, 2], "b": [0.1, 0.2]},
        ),
        ("a,b\nTotal,1\nTotal,2\n", {"a": ["Total", "Total"], "b": [1, 2]}),
    ],
)
def test_harder_files(tmp_path, content, expected):
    assert Shard(save(tmp_path, content)).to_arrow().to_pydict() == expected


def test_booleans_and_times(tmp_path):
    path = save(tmp_path, "b,d,t,z\nTRUE,1970-01-02,1970-01-01 00:00:01,1970-01-01 00:00:02 UTC\n")
    assert as_lists(whole(path)) == {"b": [True], "d": [1], "t": [10**6], "z": [2 * 10**6]}


@pytest.mark.parametrize(
    "spelling",
    ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%-d %B %Y", "%b %-d, %Y", "%d-%b-%Y", "%A, %B %d, %Y"],
)
@pytest.mark.parametrize("clock", ["", " %H:%M", " %I:%M:%S %p"])
def test_dates_in_any_spelling_that_is_not_ambiguous(tmp_path, spelling, clock):
    times = [
        dt.datetime(2024, 1, 2, 0, 5),
        None,
        dt.datetime(1999, 9, 30, 12, 0),
        dt.datetime(2000, 3, 4, 23, 59),
    ]
    lines = "".join(f"{time.strftime(spelling + clock) if time else ''};1\n" for time in times)
    read = Shard(save(tmp_path, "when;a\n" + lines)).to_arrow()["when"].to_pylist()
    assert read == [time if clock else time and time.date() for time in times]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a:b\n1:2\n", {"delimiter": ":"}, {"a": [1], "b": [2]}),
        ("é,b\né,2\n".encode("cp1252"), {"encoding": "cp1252"}, {"é": ["é"], "b": [2]}),
        ("1,2\n3,4\n", {"header_line": 0}, {"column_1": [1, 3], "column_2": [2, 4]}),
        ("x,y\n1,2\n3,4\n", {"header_line": 2}, {"1": [3], "2": [4]}),
        ("a;b\n1,234;1\n", {"decimal": ","}, {"a": [1.234], "b": [1]}),
        ("a,b\n1.234,1\n", {"thousands": "."}, {"a": [1234], "b": [1]}),
        ("a,b\n1 234.5,1 000\n", {"thousands": " "}, {"a": [1234.5], "b": [1000]}),
        ("a,b\n01/02/24,1\n", {"date_format": "%d/%m/%y"}, {"a": [dt.date(2024, 2, 1)], "b": [1]}),
        ("Zip,b\n007,1\n", {"text": ["zip"]}, {"Zip": ["007"], "b": [1]}),
        ("n,a\nx,1\nTotal,1\n", {"totals": False}, {"n": ["x", "Total"], "a": [1, 1]}),
        ("n,a\nx,1\nTotal,9\n", {"totals": True}, {"n": ["x"], "a": [1]}),
    ],
)
def test_options_take_the_place_of_guesses(tmp_path, content, options, expected):
    assert Shard(Csv(save(tmp_path, content, "t.export"), **options)).to_arrow().to_pydict() == expected


@pytest.mark.parametrize("limit", [None, "100kB"])
@pytest.mark.parametrize("late", ["x", "0x1F", str(2**53 + 1), "1,000.5", " 7 "])
def test_a_late_cell_counts_as_an_early_one(tmp_path, monkeypatch, late, limit):
    monkeypatch.setattr("roundel._data.files.survey._BLOCK_BYTES", 4096)
    rows = [f"{i};{i}.50\n" for i in range(5000)]
    first, last = (
        Shard(save(tmp_path, "".join(["a;b\n", *each])), memory_limit=limit).to_arrow().to_pylist()
        for each in ([f"{late};{late}\n", *rows], [*rows, f"{late};{late}\n"])
    )
    assert last == [*first[1:], first[0]]
    assert len(last) == 5001


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("roundel._data.files.blocks.MAX_ROW_BYTES", 1 << 20)
    path = save(tmp_path, gzip.compress(b"a,b\n" + b"1,2\n" * 50 + b"x" * (8 << 20)), "t.csv.gz")
    with pytest.raises(ValueError, match="longer than 1,048,576 bytes"):
        Shard(path)


def test_a_row_is_not_blank_merely_because_the_chosen_columns_are(tmp_path):
    assert Shard(save(tmp_path, "a,b\n,1\n,\n2,3\n"), columns=["a"]).to_arrow()["a"].to_pylist() == [None, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "a;b\n1,234;1\n",
            "'1,234' there, and nothing shows whether that mark is for decimals or for thousands",
        ),
        ("a;b\n1.234;1\n", "decimals or for thousands"),
        ('a,b\n"1,234",1\n', "decimals or for thousands"),
        ("a;b\n1,5;1\n2.5;1\n", "its values are not all"),
        ("a,b\n1,1\n#DIV/0!,2\n", "'#DIV/0!' there, so its values are not all"),
        ("a,b\n01/02/2024,1\n", "'01/02/2024' there, and no date shows whether the day is first"),
        ("a,b\n0x1F,1\n", "'0x1F' there"),
        (f"a,b\n{2**70},1\n", "one 64-bit type holds"),
        (f"a,b\n{2**53 + 1},1\n7.5,2\n", f"'{2**53 + 1}' there"),
        ('a,b\n"1,2",1\n"4,5",0\n7,1\n', "could be a list or have a decimal comma"),
        ("a,b\n31/02/2024,1\n", "'31/02/2024' there"),
        ("name,city,note\nann,rome\nbob,oslo\n", "line 2 has 2 values where the header has 3"),
        ("Ann,2020\nBob,2021\n", "add a header line"),
        ("1.5,2\n3.5,4\n", "line 1 has numbers where the columns' names belong"),
        ("5.1,NA,1\n4.9,3.0,2\n", "add a header line"),
        ("5.1,?,1\n4.9,3.0,2\n", "add a header line"),
        ('a\tb\nx\t0\n"so it\t1\ngoes\t2\nhe said" at last\t3\n', "opens at line 3 and closes .* at line 5"),
        ("a,b\n2024-01-01,1\n45293,2\n", "its values are not all"),
        ("Ann,2\nBob,4\n", "add a header line"),
        ("Title\na,b\n1,2\n\n3,4,5\n6,7\n", "line 5 has 3 values where the header has 2"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 2 has 4 values where the header has 2"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4 has 2 values where the header has 3"),
        ('a,b\n1,x\n2,"cut sh', "never closed"),
        ("year,n,a\n2024,x,1\n2024,y,2\n2024,Total,3\n", "seems to be totals"),
        ("a,b\n1,2\n".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], "truncated data"),
        ("a,b\né,2\n".encode("cp1252"), "is not in UTF-8"),
    ],
)
def test_what_cannot_be_read_for_sure_is_named(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"t\.csv.*{message}"):
        whole(save(tmp_path, content))


def test_a_truncated_archive_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"t\.csv\.gz.*runcated"):
        Shard(save(tmp_path, gzip.compress(CLEAN.encode())[:-12], "t.csv.gz"))


def test_text_in_another_encoding_spoils_only_its_own_column(tmp_path):
    assert whole(save(tmp_path, CLEAN.encode("cp1252")), ["price"])["price"].tolist() == EXPECTED["price"]


def test_types_follow_from_every_row_and_every_file(tmp_path):
    save(tmp_path, "a,b,c\n" + "1,,1\n" * 300_000 + "0.5,2,1\n", "1.csv")
    second = save(tmp_path, "C,b,a\nx,3,2\n", "2.csv")
    shard = Shard(tmp_path)
    assert shard.schema.types == [pa.float64(), pa.int64(), pa.string()]
    assert shard.to_arrow()[-2:].to_pydict() == {"a": [0.5, 2], "b": [2, 3], "c": ["1", "x"]}
    with pytest.raises(ValueError, match=re.escape(f"{second} has 'x' there")):
        shard.loader(1, ["c"])
    save(tmp_path, "a,b\n1,2\n", "2.csv")
    with pytest.raises(ValueError, match=re.escape(f"has 'c' and {second} does not")):
        Shard(tmp_path)


def test_quoted_line_breaks_survive_any_block_boundary(tmp_path):
    choose = random.Random(0).choices
    texts = ["x" + "".join(choose('ab\n\n",;', k=k % 300)) for k in range(3000)] + ["long\n" * 50_000]
    content = io.StringIO()
    csv.writer(content).writerows([("id", "text"), *enumerate(texts)])
    table = Shard(save(tmp_path, content.getvalue()), memory_limit="100kB").to_arrow()
    assert table.to_pydict() == {"id": list(range(len(texts))), "text": texts}
