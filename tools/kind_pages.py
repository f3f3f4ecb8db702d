"""Writes docs/kinds/, a page for each kind, from the text that `gradsan explain` prints: `kind_pages.py [FOLDER]`."""

import re
import sys
import textwrap
from pathlib import Path

from gradsan.kinds import registry
from gradsan.model.finding import KINDS

DOCS = Path(__file__).resolve().parent.parent / "docs"
HEAD = "<!-- tools/kind_pages.py writes this page from the docstring of the kind's module. -->"
FOOT = """\
The examples need `import torch` and `from torch import nn`. The [tutorial](../graph-life-cycle.md) explains the words.
`gradsan explain {kind}` shows this page in the terminal. There is also a [list of all kinds](../kinds.md)."""
_EXAMPLE = re.compile(r"(^    .*\n(?:\n*    .*\n)*)", re.MULTILINE)
_CODE_OR_MARKUP = re.compile(r"`[^`]*`|(?P<markup>(?<!\w)_|_(?!\w)|[*<])")


def escaped(prose):
    def escape(found):
        return "\\" + found[0] if found["markup"] else found[0]

    return _CODE_OR_MARKUP.sub(escape, prose)


def page_of(kind):
    headline, text = registry.manual(kind).strip().split("\n\n", 1)
    summary = headline.removeprefix(f"{kind}: ")
    if summary.split()[0].isalpha():  # a name such as zero_grad() stays as it is spelled
        summary = summary[0].upper() + summary[1:]
    body = ""
    for part in _EXAMPLE.split(text + "\n"):
        if _EXAMPLE.fullmatch(part):
            body += f"```python\n{textwrap.dedent(part)}```\n"
        else:
            body += escaped(part)
    return f"# {kind}\n\n{HEAD}\n\n**{escaped(summary)}**\n\n{body}\n---\n\n{FOOT.format(kind=kind)}\n"


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else DOCS / "kinds"
    folder.mkdir(exist_ok=True)
    for kind in KINDS:
        (folder / f"{kind}.md").write_text(page_of(kind), encoding="utf-8")
