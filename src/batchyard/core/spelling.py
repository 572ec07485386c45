"""Guesses which known name a mistyped one was meant to be. No guess is better than a wrong one."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

_COMPRESSION = re.compile(r"\.(gz|bgz|bz2|xz|zst)$")
_SAME_FORMAT = {"fastq": "fq", "fasta": "fa", "fna": "fa", "yaml": "yml", "jpeg": "jpg"}
_LEAST_LIKENESS = 0.7


def resembles(word: str, known: Iterable[str]) -> bool:
    """Whether `word` is too like a known name to be ignored, even if we cannot say which it is.

    >>> resembles("fq3", ["fq1", "fq2"]), resembles("print", ["fq1", "fq2"])
    (True, False)
    """
    return bool(get_close_matches(word.casefold(), [name.casefold() for name in known], n=1))


def meant_word(word: str, known: Iterable[str]) -> str | None:
    """The one known name that is most like `word`, if a slip could explain the difference.

    >>> meant_word("aling/s1", ["align/s1", "align/s2"]), meant_word("align/s3", ["align/s1"])
    ('align/s1', None)
    """
    scores = {name: _likeness(word.casefold(), name.casefold()) for name in known}
    best = max(scores.values(), default=0)
    found = [name for name, score in scores.items() if score == best]
    return found[0] if best >= _LEAST_LIKENESS and len(found) == 1 else None


def _likeness(typed: str, name: str) -> float:
    """From 0 to 1. Numbers tell samples and lanes apart, so they must agree."""
    if re.findall(r"\d+", typed) != re.findall(r"\d+", name):
        return 0
    # What two names share, such as a job's group, says nothing about the parts that differ.
    ours, theirs = _words(typed), _words(name)
    if len(ours) == len(theirs) > 1:
        return min(map(_word_likeness, ours, theirs))
    return _word_likeness(typed, name)


def _word_likeness(typed: str, name: str) -> float:
    ratio = SequenceMatcher(None, typed, name).ratio()
    if len(typed) == len(name) > 2:
        wrong = [(a, b) for a, b in zip(typed, name, strict=True) if a != b]
        if len(wrong) == 1 or (len(wrong) == 2 and wrong[0] == wrong[1][::-1]):
            return max(ratio, 0.8)
    is_cut_short = len(typed) > 3 and name.startswith(typed)
    return max(ratio, _LEAST_LIKENESS) if is_cut_short else ratio


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)


def meant_file(name: str, known: Iterable[str]) -> str | None:
    """The one known file that has `name` but for case, separators, or how its format is written.

    A misspelling is never guessed at: "anna.fq" may be a slip for "anne.fq", or another sample.

    >>> meant_file("s_1.fq", ["S-1.fastq.gz", "s_2.fq"]), meant_file("anna.fq", ["anne.fq"])
    ('S-1.fastq.gz', None)
    """
    wanted = _essence(name)
    found = [each for each in known if each != name and _essence(each) == wanted]
    return found[0] if len(found) == 1 else None


def _essence(name: str) -> str:
    stem, dot, ending = _COMPRESSION.sub("", name.strip().casefold()).rpartition(".")
    return re.sub(r"[ -]", "_", stem + dot + _SAME_FORMAT.get(ending, ending))
