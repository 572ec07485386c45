"""Draws the graph of groups as SVG: in columns from left to right, with edges around the boxes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from batchyard.core.report import Group
from batchyard.core.units import counted
from batchyard.ui import summaries
from batchyard.ui.markup import Markup, state_bar, tag

from .sections import duration

WIDTH, HEIGHT, _LANE, _ACROSS, _DOWN = 136, 62, 4, 40, 14
_LONGEST_NAME = 15
_MOST_EDGES = 30
"""With more, those that other edges imply are left out."""

Edge = tuple[str, str]
Spot = str | tuple[Edge, int]
"""A group's box, or the place where an edge crosses a column."""


def _essential(names: Sequence[str], edges: Sequence[Edge]) -> list[Edge]:
    below: dict[str, set[str]] = {}
    for name in reversed(names):
        below[name] = set().union(*({b} | below[b] for a, b in edges if a == name))
    return [(a, b) for a, b in edges if not any(b in below[c] for x, c in edges if x == a)]


def _columns(
    names: Sequence[str], edges: Sequence[Edge]
) -> tuple[list[list[Spot]], list[list[Spot]]]:
    """What stands in each column from the top down, and the spots along each edge."""
    column: dict[str, int] = {}
    for name in names:
        column[name] = max((column[a] + 1 for a, b in edges if b == name), default=0)
    columns: list[list[Spot]] = [[] for _ in range(max(column.values()) + 1)]
    for name in names:
        columns[column[name]].append(name)
    routes, before = [], dict[Spot, list[Spot]]()
    for edge in edges:
        crossings = [(edge, at) for at in range(column[edge[0]] + 1, column[edge[1]])]
        for crossing in crossings:
            columns[crossing[1]].append(crossing)
        route: list[Spot] = [edge[0], *crossings, edge[1]]
        routes.append(route)
        for one, other in pairwise(route):
            before.setdefault(other, []).append(one)
    for left, right in pairwise(columns):
        rows = {spot: row for row, spot in enumerate(left)}
        middles = {spot: fmean(rows[each] for each in before[spot]) for spot in right}
        right.sort(key=middles.__getitem__)
    return columns, routes


def _box(name: str, group: Group, x: float, y: float, is_critical: bool) -> Markup:
    label = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    mean = (
        f" \N{MULTIPLICATION SIGN} {duration(group.seconds / group.timed)}" if group.timed else ""
    )
    return tag(
        "g",
        tag("title", f"{name}: {summaries.of_counts(group)}"),
        tag("rect", width=WIDTH, height=HEIGHT, rx=7, class_="frame"),
        tag("text", label, x=10, y=20, class_="name"),
        tag("text", counted(group.total, "job") + mean, x=10, y=37),
        state_bar(group, WIDTH - 20, 7, x=10, y=46),
        transform=f"translate({x:g} {y - HEIGHT / 2:g})",
        class_="box critical" if is_critical else "box",
        data_group=name,
        tabindex=0,
        role="button",
    )


def diagram(groups: Mapping[str, Group], edges: Collection[Edge], path: Sequence[str]) -> Markup:
    """`path` has the group of each job on the critical path."""

    def box(name: str, x: float, y: float) -> Markup:
        return _box(name, groups[name], x, y, name in path)

    return drawing(list(groups), edges, box, path)


def drawing(
    groups: Sequence[str],
    edges: Collection[Edge],
    box: Callable[[str, float, float], Markup],
    path: Sequence[str],
    *more: Markup,
    **attributes: object,
) -> Markup:
    """`box` draws a group at its left edge and middle. The rest goes into the `svg` element."""
    names = _parents_first(groups, edges)
    rank = {name: number for number, name in enumerate(names)}
    # Groups may need each other, although jobs cannot. Such a pair has one edge with two heads.
    onward = sorted({(a, b) if rank[a] < rank[b] else (b, a) for a, b in edges})
    if len(onward) > _MOST_EDGES:
        onward = _essential(names, onward)
    columns, routes = _columns(names, onward)
    sizes = [
        [(HEIGHT if isinstance(s, str) else _LANE) + _DOWN for s in spots] for spots in columns
    ]
    height, places = max(map(sum, sizes)), dict[Spot, tuple[float, float]]()
    for number, spots in enumerate(columns):
        top = (height - sum(sizes[number])) / 2
        for spot, size in zip(spots, sizes[number], strict=True):
            places[spot] = (2 + number * (WIDTH + _ACROSS), top + size / 2)
            top += size
    lines, steps = [], set(pairwise(path))
    for edge, route in zip(onward, routes, strict=True):
        x, y = places[route[0]]
        course = f"M{x + WIDTH:g} {y:g}"
        for spot in route[1:]:
            (x, to), bend = places[spot], places[spot][0] - _ACROSS / 2
            course += f"C{bend:g} {y:g} {bend:g} {to:g} {x:g} {to:g}"
            course, y = course + f"h{WIDTH}" * (not isinstance(spot, str)), to
        heads = {"marker_end": edge in edges, "marker_start": edge[::-1] in edges}
        markers = {end: "url(#head)" for end, has in heads.items() if has}
        lines.append(
            tag("path", d=course, class_="edge" + " critical" * (edge in steps), **markers)
        )
    head = tag(
        "marker",
        tag("path", d="M0 0L7 3.5L0 7z", fill="context-stroke"),
        id="head",
        orient="auto-start-reverse",
        markerUnits="userSpaceOnUse",
        markerWidth=7,
        markerHeight=7,
        refX=7,
        refY=3.5,
    )
    boxes = [box(name, *places[name]) for name in names]
    width = len(columns) * (WIDTH + _ACROSS) - _ACROSS + 4
    return tag("svg", *more, head, lines, boxes, width=width, height=height, **attributes)


def _parents_first(names: Sequence[str], edges: Collection[Edge]) -> list[str]:
    left, order = list(names), []
    while left:
        free = (b for b in left if not any((a, b) in edges for a in left))
        order.append(next(free, left[0]))
        left.remove(order[-1])
    return order
