"""The code blocks of the manual."""

import re

from tests.support.minio import ROOT


def blocks(page):
    """(language, title, code) for each. Blocks with a title are files, and `console` blocks are not run."""
    return re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', (ROOT / page).read_text(), re.S | re.M)


def titled(page, title):
    (code,) = [code for _, name, code in blocks(page) if name == title]
    return code


def code(page, language):
    """All blocks in that language that are not files."""
    return "\n".join(text for kind, title, text in blocks(page) if kind == language and not title)
