"""Pictures as DOT, and laid out by the Graphviz that pygraphviz bundles."""

import html
import importlib.util
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from gradsan.model.picture import Arrow, Box, Picture
from gradsan.model.words import count, size
from gradsan.report.text import printable

NEEDS_LAYOUT = (
    "Pictures need pygraphviz."
    " Install Graphviz with its headers, and then run: pip install pygraphviz"
)
_WIDTH = 42
"""The characters in a line of a box."""
_NARROW = 20
"""The same on a phone, where two boxes should fit side by side."""
_RED = "#b3261e"
_GREY = "#59636e"
_FONT = 'fontname="DejaVu Sans,Verdana,sans-serif" fontsize="10"'
_BOX = f'shape="box" style="filled,rounded" fillcolor="white" color="{_GREY}" margin="0.18,0.06"'
_WORDS = {
    "freed": "SAVES FREED",
    "modified": "SAVE OVERWRITTEN",
    "shared": "SHARED",
    "fails": "FAILS HERE",
    "nan": "NOT FINITE FROM HERE",
}
_LOOKS = {  # later ones win, and each differs in more than colour
    "leaf": {"shape": "ellipse", "fillcolor": "#ddf0ff", "margin": "0.02,0.02"},
    "output": {"fillcolor": "#dcf5e1", "penwidth": "1.8"},
    "event": {"shape": "note", "margin": "0.18,0.06", "style": "filled", "fillcolor": "#f0f1f3"},
    "input": {"style": "filled,rounded,dotted", "fillcolor": "#f0f1f3"},
    "shared": {"peripheries": "2", "fillcolor": "#fff3c4"},
    "freed": {"style": "filled,rounded,dashed", "fillcolor": "#ffe9e6"},
    "modified": {"style": "filled,rounded,dashed", "fillcolor": "#ffe9e6"},
    "fault": {"penwidth": "3", "color": _RED},
    "nan": {"fillcolor": "#ffe9e6"},
    "fails": {"penwidth": "3", "color": _RED, "fillcolor": "#ffe9e6"},
}
_BAND = 'label="" style="filled,rounded" fillcolor="#eef2f7" color="#c5ced8" margin="10"'
_TITLE = 'shape="plain" style="" fontsize="13" class="title"'
_ARROWS = {
    "path": {"penwidth": "2.4", "color": "#24292f"},
    "fault": {"penwidth": "4", "color": _RED, "fontcolor": _RED},
    "event": {"style": "dashed"},
}


def _text(text: str, most: int = 56) -> str:
    """Graphviz reads backslashes as escapes, also in an HTML-like label."""
    if len(text) > most:
        text = text[: most - 3] + "..."
    return html.escape(printable(text)).replace("\\", "\\\\").replace("]", "&#93;") or " "


def _wrapped(pieces: list[str], width: int) -> list[str]:
    lines: list[str] = []
    for piece in filter(None, pieces):
        if lines and len(lines[-1]) + len(piece) < width:
            lines[-1] += f"  {piece}"
        else:
            lines.append(piece)
    return lines


def _broken(text: str, width: int) -> list[str]:
    """Breaks text at spaces, after the dots of a name, and between the words of a very long one."""
    words = []
    for word in re.split(r"(?<=[ .])(?=\S)", text):
        if len(word) > width + 4:
            words += re.split(r"(?<=[a-z])(?=[A-Z])|(?<=_)", word)
        else:
            words.append(word)
    lines = [""]
    for word in words:
        if lines[-1] and len(lines[-1]) + len(word.rstrip()) > width:
            lines.append("")
        lines[-1] += word
    return [line.rstrip() for line in lines if line]


def _facts(box: Box, width: int) -> list[str]:
    facts = [*_broken(box.op, width), box.shape]
    if box.nodes > 1 and "leaf" not in box.marks:
        facts.append(count(box.nodes, "node"))
    if box.saved_bytes:
        facts.append(f"saves {size(box.saved_bytes)}")
    return _wrapped(facts, width)


def _where(box: Box, *, with_source: bool) -> list[str]:
    where = []
    if box.place and box.lines > 1:
        where.append(f"{box.lines:,} lines, the last:")
    where.append(re.split(r"[/\\]", box.place)[-1])
    if with_source:
        where.append(box.source)
    return where


def _warnings(box: Box, width: int) -> list[str]:
    lines = []
    if "event" not in box.marks:
        words = [word for mark, word in _WORDS.items() if mark in box.marks]
        lines += _broken(", ".join(words), width)
    return lines + _broken(box.remark, width)


def _label(box: Box, *, narrow: bool) -> str:
    width = _NARROW if narrow else _WIDTH
    title_size = 11 if narrow else 13
    rows = []
    if narrow and box.band:
        rows.append(f"<i>{_text(box.band)}</i>")
    for line in _broken(box.title, width - 4) or [""]:
        rows.append(f'<font point-size="{title_size}"><b>{_text(line)}</b></font>')
    rows += map(_text, _facts(box, width))
    for line in _wrapped(_where(box, with_source=not narrow), width):
        rows.append(f'<font color="{_GREY}">{_text(line, width)}</font>')
    for line in _warnings(box, width):
        rows.append(f'<font color="{_RED}"><b>{_text(line)}</b></font>')
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{cells}</table>>'


def _attributes(given: dict[str, str]) -> str:
    return " ".join(f'{name}="{value}"' for name, value in given.items())


def _node(index: int, box: Box, *, narrow: bool) -> str:
    marks = [mark for mark in _LOOKS if mark in box.marks]
    looks: dict[str, str] = {}
    for mark in marks:
        looks.update(_LOOKS[mark])
    if narrow:
        looks["margin"] = "0.12,0.05"
        if looks.get("shape") == "ellipse":  # an ellipse is half as wide again as its text
            looks["shape"] = "box"
    looks["class"] = " ".join([f"box-{index}", *marks])
    return f"b{index} [label={_label(box, narrow=narrow)} {_attributes(looks)}]"


def _edge(arrow: Arrow) -> str:
    style = arrow.style if arrow.style in _ARROWS else "plain"
    looks = _attributes({**_ARROWS.get(style, {}), "class": style})
    if label := "<br/>".join(f"  {_text(line)}" for line in arrow.label.splitlines()):
        looks += f" label=<{label}>"
    return f"b{arrow.tail} -> b{arrow.head} [{looks}]"


def _defaults(caption: str, *, narrow: bool) -> list[str]:
    spacing = 'nodesep="0.1" pad="0.03"' if narrow else 'nodesep="0.3" pad="0.15"'
    graph = f'{_FONT} ranksep="0.28" {spacing} newrank="true"'
    if label := "<br/>".join(_text(line, 200) for line in textwrap.wrap(caption, 80)):
        graph += f" label=<{label}>"
    return [
        f"graph [{graph}]",
        f"node [{_FONT} {_BOX}]",
        f'edge [{_FONT} color="{_GREY}" arrowsize="0.7"]',
    ]


def _cluster(picture: Picture, number: int, band: str, members: list[int]) -> list[str]:
    """A band's frame. Its title is a node, since arrows go round those but through a label."""
    rows = [f"subgraph cluster_{number} {{", f"graph [{_BAND}]"]
    for index in members:
        rows.append(_node(index, picture.boxes[index], narrow=False))
    below_others = {arrow.head for arrow in picture.arrows if arrow.tail in members}
    top = min(set(members) - below_others, default=members[0])
    rows.append(f"t{number} [label=<<b>{_text(band)}</b>> {_TITLE}]")
    rows.append(f't{number} -> b{top} [style="invis"]')
    return [*rows, "}"]


def to_dot(picture: Picture, *, caption: bool = True, narrow: bool = False) -> str:
    rows = _defaults(picture.caption if caption else "", narrow=narrow)
    bands: dict[str, list[int]] = {}
    for index, box in enumerate(picture.boxes):
        # A frame takes a column of its own, so in a narrow drawing each box names its band instead.
        if box.band and not narrow:
            bands.setdefault(box.band, []).append(index)
        else:
            rows.append(_node(index, box, narrow=narrow))
    for number, (band, members) in enumerate(bands.items()):
        rows += _cluster(picture, number, band, members)
    for number in range(1, len(bands)):  # this keeps the bands in order, from left to right
        rows.append(f't{number - 1} -> t{number} [style="invis" constraint="false"]')
    rows += map(_edge, picture.arrows)
    return "digraph gradsan {\n" + "".join(f"  {row}\n" for row in rows) + "}\n"


@contextmanager
def _without_complaints() -> Iterator[None]:
    """On first use, the bundled fontconfig complains on stderr about newer system settings."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def can_lay_out() -> bool:
    return importlib.util.find_spec("pygraphviz") is not None


def lay_out(picture: Picture, form: str, *, caption: bool = True, narrow: bool = False) -> bytes:
    if not can_lay_out():
        raise ImportError(NEEDS_LAYOUT)
    import pygraphviz

    source = to_dot(picture, caption=caption, narrow=narrow)
    with _without_complaints():
        return cast(bytes, pygraphviz.AGraph(string=source).draw(format=form, prog="dot"))


def to_svg(picture: Picture, *, caption: bool = True, narrow: bool = False) -> str:
    """The element alone, fit to stand in a page."""
    document = lay_out(picture, "svg", caption=caption, narrow=narrow).decode()
    return document[document.index("<svg") :]
