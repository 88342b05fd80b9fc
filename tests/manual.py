"""The pages of the manual, and the code in them."""

import re
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    """The number of lines before each block in one of the languages, and its text."""
    text = page.read_text("utf-8")
    found = (block for block in _BLOCK.finditer(text) if block[2] in languages and not block[1])
    return [(text.count("\n", 0, block.start(3)), block[3]) for block in found]


def run_page(page):
    """Run the Python blocks in one namespace, and return it. Tracebacks have the page's line numbers."""
    names = {"__name__": "__main__"}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for lines_before, code in blocks(page, "python"):
            exec(compile("\n" * lines_before + code, page, "exec"), names)
    return names
