"""Makes ids and labels that Google accepts out of any text."""

import getpass
import os
import re
import unicodedata

LONGEST = 63
LONGEST_PREFIX = 22
"""An array's name takes up to 40 characters of a job's id."""
SWITCHES = ("goog-batch-skip-quota-check", "goog-batch-allow-insecure-linux-headers-installation")
"""Google's own labels, which it documents for users to put on a job."""


def label_value(text: str) -> str:
    """
    >>> label_value("Zoë O'Neil"), label_value("解析")
    ('zoe-o-neil', '')
    """
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.sub(r"[^a-z0-9_]+", "-", "".join(letters).lower()).strip("-")[:LONGEST]


def id_prefix(text: str) -> str:
    """
    >>> id_prefix("2024_RNA seq"), id_prefix("!")
    ('rna-seq', 'batchyard')
    """
    plain = re.sub(r"[-_]+", "-", label_value(text)).lstrip("0123456789-")
    return plain[:LONGEST_PREFIX].rstrip("-") or "batchyard"


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # In a container, a user may have no name.
        return str(os.getuid())


def check_label(key: str, value: str) -> None:
    """Raises ValueError with a finished cause. Google takes lower-case letters of any script."""
    is_reserved = key.startswith(("goog-", "google-", "batch-job-")) or key == "batch-node"
    if is_reserved and key not in SWITCHES:
        raise ValueError(f"{key!r:.80} is among those that Google keeps for itself")
    if not key[:1].isalpha():
        raise ValueError(f"{key!r:.80} must begin with a letter")
    for text in (key, value):
        if not re.fullmatch(rf"[\w-]{{0,{LONGEST}}}", text) or text != text.lower():
            raise ValueError(
                f"{text!r:.80} can only have up to {LONGEST} lower-case letters, digits, _ and -; "
                f'write "{label_value(text)}"'
            )
