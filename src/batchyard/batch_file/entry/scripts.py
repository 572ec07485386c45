"""Tells which variables a shell script names, by looking at it and without running it."""

import re

_NAME = r"[A-Za-z_]\w*"
_EXPANDED = re.compile(rf"\$\{{?[#!]?({_NAME})", re.ASCII)
# Where a name needs no $: arithmetic, subscripts and slices.
_BARE = re.compile(
    r"\blet [^;\n]{0,500}|\w+ -(?:eq|ne|[lg][te]) \w*|\(\((?:(?!\)\)).){0,500}|"
    r"\$\{\w+(?:\[|:(?![-=?+]))[^}\n]{0,500}"
)
_LOOKED_UP = re.compile(rf"(?i:environ(?:\.get)?|getenv|\$ENV)[\[({{]\\?[\"']?({_NAME})", re.ASCII)

_PIECE = re.compile(r"""\\.|(?<!\S)\#[^\n]*|'[^']*'|"((?:\\.|[^"\\])*+)"|\$\{?\w+\}?""", re.DOTALL)
_NEEDED = re.compile(r"\\.|\$([a-z]\w*)|\$\{([a-z]\w*)\}", re.ASCII | re.DOTALL)
_BRACED = re.compile(rf"(?<![${{%@\\])\{{({_NAME}(?:\.\w+)*)\}}", re.ASCII)
_UNFORESEEABLE = re.compile(r"<<|\b(?:source|eval|module|conda)\b|(?:^|[\s;&|(])\.\s|set \+\w*[uo]")

INHERITED = frozenset(
    """CC COLUMNS DISPLAY EDITOR ENV GROUP GROUPS HOME HOST HOSTNAME IFS LANG LANGUAGE LINES
    LOGNAME MAIL OLDPWD PAGER PATH PPID PWD RANDOM REPLY SCRATCH SECONDS SHELL TEMP TERM TMP
    TMPDIR TZ UID USER USERNAME WORK""".split()  # noqa: SIM905
)
"""What a script means by these is never a column that is spelt alike, such as `path`."""


def named_variables(script: str) -> list[str]:
    """Every name that the script may read. Too many do little harm; too few would.

    >>> named_variables('cut -f "$((index + 1))" "${file%.gz}"')
    ['file', 'index']
    """
    names = _EXPANDED.findall(script) + _LOOKED_UP.findall(script)
    for stretch in _BARE.findall(script):
        names += re.findall(_NAME, stretch, re.ASCII)
    return list(dict.fromkeys(names))


def needed_variables(script: str) -> list[str]:
    """Lower-case names that the script surely reads and never sets. In doubt, none.

    >>> needed_variables('''for i in 1 2; do awk '{print $x}' "$reads" ${opt:-} $i; done''')
    ['reads']
    """
    if _UNFORESEEABLE.search(script):
        return []
    names: list[str] = []
    for piece in _PIECE.finditer(script):
        if piece[1] and ("$(" in piece[1] or "`" in piece[1]):
            break  # Quotes nest from here on, which a pattern cannot follow.
        if piece[0][0] in '"$':
            names += [bare or braced for bare, braced in _NEEDED.findall(piece[0])]
    # A name that also stands without $, or with a default, may be set or tested somewhere.
    handled = set(re.findall(r"(?<![\w${])\w+", script) + re.findall(r"\$\{(\w+):?[-=+?]", script))
    return [name for name in dict.fromkeys(names) if name and name not in handled]


def braced_names(script: str) -> list[str]:
    """Names written as `{name}` that it never reads, outside what may be another program's code.

    >>> braced_names('''cp {a} "{b}.txt" '{c}' {d} "$d"''')
    ['a', 'b']
    """
    if "<<" in script:
        return []
    plain = _PIECE.sub(lambda piece: piece[1] if piece[1] and "'" not in piece[1] else " ", script)
    named = named_variables(script)
    return [name for name in dict.fromkeys(_BRACED.findall(plain)) if name not in named]
