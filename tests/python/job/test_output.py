"""Workers' output, as the driver shows it."""

import io
import re

import pytest

from roundel._job.output import Output


def test_lines_of_different_ranks_never_mix_however_they_are_cut():
    shown = io.StringIO(newline="")
    output = Output(2, stdout=shown)
    for byte in "é\n10%\r\nend".replace("\r\n", "\r").encode():
        output.write(0, "stdout", bytes([byte]))
        output.write(1, "stdout", b"x")
    output.flush()
    assert shown.getvalue() == "[0]<stdout>:é\n[0]<stdout>:10%\r[0]<stdout>:end\n[1]<stdout>:xxxxxxxxxx\n"


def test_files_are_named_with_padded_ranks_and_lines_may_carry_the_time(tmp_path):
    Output(11, stderr=io.StringIO(), timestamps=True, folder=tmp_path).write(3, "stderr", b"text\n")
    written = (tmp_path / "rank.03" / "stderr").read_text()
    assert re.fullmatch(r"\w{3} \w{3} +\d+ [\d:]{8} \d{4}\[3\]<stderr>:text\n", written)
    assert (tmp_path / "rank.10" / "stdout").read_text() == ""


def test_a_closed_stream_gives_one_warning():
    closed = io.StringIO()
    closed.close()
    output = Output(1, stdout=closed)
    with pytest.warns(RuntimeWarning, match="the job goes on") as warned:
        for _ in range(3):
            output.write(0, "stdout", b"line\n")
    assert len(warned) == 1


def test_a_stream_that_cannot_encode_a_character_still_gets_the_line():
    target = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    Output(1, stdout=target).write(0, "stdout", "loss \N{SNOWMAN} 0.5\n".encode())
    assert target.buffer.getvalue() == b"[0]<stdout>:loss \\u2603 0.5\n"
