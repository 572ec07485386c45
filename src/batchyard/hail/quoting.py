"""Puts paths into a shell script so that each stays one word, whatever quotes it stands in.

It follows the shell's quoting only as far as that takes, and knows nothing of resources.
"""

import re
from collections.abc import Iterable, Iterator

HOLE = "\0"
"""Marks where a path goes. No script can hold this character."""

_AROUND = {
    "bare": '"{}"',
    "comment": "{}",
    "double": "{}",
    "document": "{}",
    "single": "'\"{}\"'",
    "dollar-single": "'\"{}\"$'",
}
_LITERAL = {
    "comment": re.compile(r"(?<![^\s;&|(])#[^\n]*"),
    "single": re.compile(r"'[^']*'?"),
    "dollar-single": re.compile(r"(?s)\$'(?:\\.|[^'\\])*'?"),
}
_DOCUMENT = re.compile(r"""<<(-?)[ \t]*((?:'[^'\n]*'|"[^"\n]*"|\\.|[^\s;&|()<>'"\\\0])+)""")
_PIECE = re.compile(r"(?s)\\[^\0]|\$?\(\(|\$\(|\$\{|<<<|\w+|.")
_COMMAND_START = re.compile(r"(?:\A|[;&|(\n{]|\b(?:do|then|else))\s*\Z")


def filled(script: str, paths: Iterable[str]) -> str:
    r"""`script` with `paths` in its holes. A path is written as it would be inside double quotes.

    >>> print(filled("cat \0 \"\0.bai\" 'see \0'", ["${a}", "${b}", "${c}"]))
    cat "${a}" "${b}.bai" 'see '"${c}"''
    """
    return _Filler(script, iter(paths)).read("bare", "", True) if HOLE in script else script


class _Filler:
    def __init__(self, script: str, paths: Iterator[str]) -> None:
        self._script = script
        self._paths = paths
        self._at = 0
        self._documents: list[tuple[str, bool, bool]] = []
        """Here-documents that begin on the next line: end word, whether quoted, whether <<-."""

    def _fill(self, text: str, context: str) -> str:
        return re.sub(HOLE, lambda _: _AROUND[context].format(next(self._paths)), text)

    def read(self, context: str, end: str, is_command: bool = False) -> str:
        """Go on up to and including `end`, or to the end of the script.

        Only among commands, and not in arithmetic or `${...}`, do `#` and `<<` begin something.
        """
        script, open_cases = self._script, 0
        out: list[str] = []
        while self._at < len(script):
            if end and script.startswith(end, self._at) and not (open_cases and end == ")"):
                self._at += len(end)
                return "".join(out) + end
            if context == "bare" and (text := self._literal(is_command)):
                out.append(text)
                continue
            match = _PIECE.match(script, self._at)
            assert match
            piece, self._at = match[0], match.end()
            if piece in ("case", "esac") and is_command:
                if _COMMAND_START.search(script, max(match.start() - 200, 0), match.start()):
                    open_cases += 1 if piece == "case" else -1
            out.append(self._continued(piece, context, is_command))
        return "".join(out)

    def _continued(self, piece: str, context: str, is_command: bool) -> str:
        """`piece`, with all that it opens."""
        is_bare = context == "bare"
        if piece == HOLE:
            return self._fill(piece, context)
        if piece == "$(" or (piece == "(" and is_bare):
            return piece + self.read("bare", ")", is_command or piece == "$(")
        if piece == "$((" or (piece == "((" and is_bare):
            return piece + self.read("bare", "))")
        if piece == "`":
            return piece + self.read("bare", "`", True)
        if piece == "${":
            return piece + self.read(context, "}")
        if piece == '"' and context != "document":
            return piece + self.read("double", '"')
        if piece == "\n" and is_bare and self._documents:
            documents, self._documents = self._documents, []
            return piece + "".join(self._body(*document) for document in documents)
        return piece

    def _literal(self, is_command: bool) -> str:
        """The single-quoted text, comment or opening of a here-document that begins here."""
        for context, pattern in _LITERAL.items():
            if (is_command or context != "comment") and (
                match := pattern.match(self._script, self._at)
            ):
                self._at = match.end()
                return self._fill(match[0], context)
        match = _DOCUMENT.match(self._script, self._at) if is_command else None
        if not match:
            return ""
        self._at = match.end()
        word, strips_tabs = re.sub(r"""['"\\]""", "", match[2]), bool(match[1])
        is_quoted = word != match[2]
        start = self._script.find("\n", self._at) + 1
        for earlier, _, tabs in self._documents:
            start = self._extent(earlier, tabs, start)[1] + 1
        self._documents.append((word, is_quoted, strips_tabs))
        # Nothing expands in a quoted document, so one with a path becomes an unquoted one.
        if is_quoted and HOLE in self._script[start : self._extent(word, strips_tabs, start)[0]]:
            return f"<<{match[1]}{_plain(word)}"
        return match[0]

    def _extent(self, word: str, strips_tabs: bool, start: int) -> tuple[int, int]:
        """Where the last line of a here-document begins and ends."""
        last = re.compile("(?m)^" + "\t*" * strips_tabs + re.escape(word) + "$")
        match = last.search(self._script, start)
        return match.span() if match else (len(self._script), len(self._script))

    def _body(self, word: str, is_quoted: bool, strips_tabs: bool) -> str:
        stop, after = self._extent(word, strips_tabs, self._at)
        body, last = self._script[self._at : stop], self._script[stop : after + 1]
        self._at = after + 1
        if HOLE not in body:
            return body + last
        if is_quoted:
            return self._fill(re.sub(r"[\\$`]", r"\\\g<0>", body), "document") + _plain(word) + "\n"
        return _Filler(body, self._paths).read("document", "") + last


def _plain(word: str) -> str:
    """An end word that needs no quotes."""
    return word if word.isidentifier() else "END_" + word.encode().hex()
