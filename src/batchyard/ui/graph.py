"""Writes the graph of a batch's groups as SVG, DOT or Mermaid."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from batchyard.core.errors import InvalidInput
from batchyard.core.units import counted
from batchyard.ui.markup import Markup, tag
from batchyard.ui.report.diagram import HEIGHT, WIDTH, Edge, drawing

_MOST_DRAWN = 200
_WIDEST_NAME = 15
"""Characters. A longer name is squeezed."""
_STYLE = (
    "svg { background: #fff; font-family: sans-serif } rect { fill: #f4f6f9; stroke: #8a93a1 }"
    ".edge { fill: none; stroke: #8a93a1 } marker path { fill: #8a93a1 }"
    "text { font-size: 11px; fill: #5b6472 } .name { font-size: 13px; font-weight: 600; fill: #1c2128 }"
)


class Groups:
    """How many jobs each group has, and which needs which."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._edges: dict[Edge, None] = {}

    def add_jobs(self, groups: Mapping[int, str], parents: Sequence[Sequence[int]]) -> None:
        """`groups` has the group of each job that is to be drawn."""
        for job, group in groups.items():
            self.counts[group] += 1
            self.connect((groups[parent] for parent in parents[job]), group)

    def connect(self, producers: Iterable[str], group: str) -> None:
        """A group without jobs is one whose jobs are known only during the run."""
        self.counts[group] += 0
        self._edges.update(((other, group), None) for other in producers if other != group)

    @property
    def edges(self) -> Collection[Edge]:
        return self._edges.keys()

    def size(self, group: str) -> str:
        return counted(self.counts[group], "job") if self.counts[group] else "known later"


def _dot(groups: Groups) -> str:
    def text(*lines: str) -> str:
        return '"' + r"\n".join(re.sub(r'["\\]', r"\\\g<0>", line) for line in lines) + '"'

    lines = ["digraph {", "  rankdir=LR", "  node [shape=box, style=rounded]"]
    lines += [f"  {text(name)} [label={text(name, groups.size(name))}]" for name in groups.counts]
    lines += [f"  {text(one)} -> {text(other)}" for one, other in groups.edges]
    return "\n".join([*lines, "}\n"])


def _mermaid(groups: Groups) -> str:
    ids = {name: f"g{number}" for number, name in enumerate(groups.counts)}
    lines = ["flowchart LR"]
    for name, short in ids.items():
        label = re.sub(r"[^\w ./-]", lambda match: f"#{ord(match[0])};", name)
        lines.append(f'  {short}["{label}<br>{groups.size(name)}"]')
    lines += [f"  {ids[one]} --> {ids[other]}" for one, other in groups.edges]
    return "\n".join(lines) + "\n"


def _svg(groups: Groups) -> str:
    if len(groups.counts) > _MOST_DRAWN:
        raise InvalidInput(
            f"its {len(groups.counts):,} groups are more than the {_MOST_DRAWN} that SVG is drawn "
            "for; use --format dot"
        )

    def box(name: str, x: float, y: float) -> Markup:
        squeezed = {"textLength": WIDTH - 20, "lengthAdjust": "spacingAndGlyphs"}
        return tag(
            "g",
            tag("rect", width=WIDTH, height=HEIGHT, rx=7),
            tag(
                "text",
                name,
                x=10,
                y=27,
                class_="name",
                **squeezed if len(name) > _WIDEST_NAME else {},
            ),
            tag("text", groups.size(name), x=10, y=44),
            transform=f"translate({x:g} {y - HEIGHT / 2:g})",
        )

    style = tag("style", _STYLE)
    return (
        drawing(
            list(groups.counts), groups.edges, box, (), style, xmlns="http://www.w3.org/2000/svg"
        )
        + "\n"
    )


FORMATS: dict[str, Callable[[Groups], str]] = {"svg": _svg, "dot": _dot, "mermaid": _mermaid}
