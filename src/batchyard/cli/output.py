"""Prints what users and their jobs wrote, so that it cannot drive a terminal."""

import codecs
import os
import re
import sys
from collections.abc import Iterable

import click
import msgspec

from batchyard.core.errors import BatchyardError, InvalidInput, explained
from batchyard.core.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def as_lines(lines: Iterable[str]) -> str:
    return printable("\n".join(line.replace("\n", "\\n") for line in lines))


def put(data: str | bytes) -> None:
    """To standard output, at once. What its encoding lacks is spelt out."""
    if isinstance(data, str):
        data = data.encode(sys.stdout.encoding, "backslashreplace")
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        # Or Python would try the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise BatchyardError(f"cannot write to standard output: {explained(error)}") from None


def save(data: bytes, path: str, what: str) -> None:
    """To a file, or with `-` to standard output."""
    if path == "-":
        put(data)
        return
    try:
        with open(path, "wb") as file:
            file.write(data)
    except OSError as error:
        raise InvalidInput(f"cannot write {what} to {explained(error)}") from None


def print_lines(lines: Iterable[str]) -> None:
    put(as_lines(lines) + "\n")


def tell(message: str) -> None:
    # In one write, as threads tell of their downloads at the same time.
    print(printable(message) + "\n", end="", file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    data = msgspec.json.encode(document)
    if sys.stdout.isatty():
        # JSON escapes only the first 32 controls.
        controls = "[\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
        data = re.sub(controls, lambda m: f"\\u{ord(m[0]):04x}", data.decode()).encode()
    put(data + b"\n")


class LogPrinter:
    """Into a file or a pipe the bytes go as they are."""

    def __init__(self) -> None:
        self.has_printed = False
        self._is_terminal = sys.stdout.isatty()
        self._heading = ""
        self._is_midline = False
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}

    def write(self, data: bytes, heading: str = "") -> None:
        self.has_printed = True
        if not self._is_terminal:
            put(data)
            return
        if heading != self._heading:
            self._heading = heading
            tell("\n" * self._is_midline + f"--- {heading} ---")
        if heading not in self._decoders:
            self._decoders[heading] = codecs.getincrementaldecoder("utf-8")("replace")
        text = self._decoders[heading].decode(data).replace("\r\n", "\n").replace("\r", "\n")
        self._is_midline = not text.endswith("\n")
        put(printable(text))

    def copy(self, path: str, heading: str = "") -> None:
        try:
            with open(path, "rb") as log:
                while data := log.read(1 << 20):
                    self.write(data, heading)
        except FileNotFoundError:
            return
