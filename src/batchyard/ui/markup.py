"""Builds HTML in which whatever is not marked as markup is text."""

from collections.abc import Iterable
from html import escape

from batchyard.core.report import Group
from batchyard.core.states import State
from batchyard.core.text import printable

COLOURS = {
    State.SUCCEEDED: "#2f9e6b",
    State.REUSED: "#7fb8c9",
    State.FAILED: "#dc4b45",
    State.SKIPPED: "#d9a326",
    State.CANCELLED: "#a9825a",
    State.RUNNING: "#3f7fe0",
    State.QUEUED: "#a596d6",
    State.WAITING: "#b4bac4",
}


class Markup(str):
    """HTML, as opposed to text."""

    __slots__ = ()


def joined(parts: Iterable[object]) -> Markup:
    """None is left out, and a list stands for its items."""
    texts: list[str] = []
    for part in parts:
        if isinstance(part, list):
            texts.append(joined(part))
        elif part is not None:
            texts.append(part if isinstance(part, Markup) else escape(printable(str(part))))
    return Markup("".join(texts))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """
    >>> tag("td", "<b>", tag("i", 1), class_="a", data_job='"', open=None)
    '<td class="a" data-job="&quot;">&lt;b&gt;<i>1</i></td>'
    """
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{joined([value])}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


def state_bar(group: Group, width: int, height: int = 8, **attributes: object) -> Markup:
    """A picture of how many jobs are in each state. A single one among many still shows."""
    counts = {state: count for state in COLOURS if (count := group.count(state))}
    parts, left = [], 0.0
    for state, count in counts.items():
        share = 3 + (width - 3 * len(counts)) * count / group.total
        place = {"x": f"{left:.1f}", "width": f"{share:.1f}", "height": height}
        parts.append(tag("rect", fill=COLOURS[state], **place))
        left += share
    return tag("svg", parts, width=width, height=height, **attributes)
