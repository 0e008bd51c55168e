"""Reads a report's documents for tests that search their text."""

import re
from pathlib import Path


def read_document(path):
    """Of an HTML page, only the content: its styles and plotly.js contain almost any word."""
    text = Path(path).read_text()
    return re.search("<main>(.*)</main>", text, re.S)[1] if str(path).endswith(".html") else text
