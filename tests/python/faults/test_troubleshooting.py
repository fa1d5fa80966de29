"""The troubleshooting page is searched by message, so what it quotes must be what the code says."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_every_quoted_message_is_in_the_source():
    files = [*(ROOT / "python").rglob("*.py"), *(ROOT / "src").rglob("*.cpp"), *(ROOT / "src").rglob("*.h")]
    # A long message is written as neighbouring literals.
    source = re.sub(r'"\s*\n\s*f?"', "", "\n".join(file.read_text() for file in files))
    first_cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in first_cells for quote in re.findall(r"`(.+?)`", cell)]
    assert len(quotes) > 30
    assert [quote for quote in quotes if quote not in source] == []
