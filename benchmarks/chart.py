"""Draws the races' ratios as bars on a logarithmic scale."""

import math

_LEFT, _WIDTH, _ROW, _DECADE = 170, 720, 20, 190


def chart(races: dict[str, dict[str, float]]) -> str:
    marks, y = [], 8
    for title, ratios in races.items():
        y += _ROW + 6
        marks.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for name, ratio in sorted(ratios.items(), key=lambda item: item[1]):
            y += _ROW
            length = max(2, round(_DECADE * math.log10(ratio / 0.5)))
            colour = "#0b6bcb" if name.startswith("batchyard") else "#a9b1ba"
            marks += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{_LEFT}" y="{y - 12}" width="{length}" height="14" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6}" y="{y}">{ratio:.{0 if ratio >= 10 else 1}f}&#215;</text>',
            ]
    y += 2 * _ROW
    marks.append(
        f'<text x="12" y="{y}" fill="#57606a">Time as a ratio to the floor; logarithmic.</text>'
    )
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 14}"'
        ' font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *marks, "</svg>\n"])
