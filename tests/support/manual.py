"""The code blocks of the manual's pages."""

import re

BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(python|bash)\n((?s:.*?))^```$", re.MULTILINE)


def blocks(page):
    return [(kind, code) for skip, kind, code in BLOCK.findall(page.read_text()) if not skip]
