"""Reads and writes counts, sizes and durations. A reader raises ValueError with the cause."""

import math
import re

GIB = 1024**3
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS_IN = {"d": 86400.0, "h": 3600.0, "m": 60.0, "min": 60.0, "s": 1.0, "ms": 0.001}


def _number(value: object) -> float | None:
    if isinstance(value, str):
        return float(value) if re.fullmatch(_NUMBER, value.strip()) else None
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        return None
    number = float(value)
    return number if math.isfinite(number) and number >= 0 else None


def parse_thousandths(value: object) -> int:
    """A count of cores or GPUs, in thousandths.

    >>> parse_thousandths(2), parse_thousandths("0.5"), parse_thousandths("250m")
    (2000, 500, 250)
    """
    if isinstance(value, str) and re.fullmatch(r"\d+m", value.strip()):
        return int(value.strip()[:-1])
    number = _number(value)
    if number is None:
        raise ValueError(f'cannot read {value!r} as a count; write 2, 0.5 or "250m"')
    return math.ceil(round(number * 1000, 6))


def parse_size(value: object) -> int:
    """A size in bytes. K, M and G count in thousands; Ki, Mi and Gi in 1024s.

    >>> parse_size("4GiB"), parse_size("500M")
    (4294967296, 500000000)
    """
    if isinstance(value, str) and (
        match := re.fullmatch(_NUMBER + r" *(?:([kmgtp])(i?)b?|b)", value.strip().lower())
    ):
        number, prefix, binary = match.groups()
        power = "kmgtp".index(prefix) + 1 if prefix else 0
        return math.ceil(float(number) * math.pow(1024 if binary else 1000, power))
    size = _number(value)
    if size is None:
        raise ValueError(f'cannot read {value!r} as a size; write "4GiB" or "500M"')
    if 0 < size < 1_000_000:
        # Other tools count in megabytes or gigabytes, and nobody means 4,000 bytes.
        raise ValueError(f'{value!r} would be bytes; add a unit, as in "{value}MiB"')
    return math.ceil(size)


def parse_duration(value: object) -> float:
    """A duration in seconds.

    >>> parse_duration("90s"), parse_duration("1h30m"), parse_duration("01:30:00")
    (90.0, 5400.0, 5400.0)
    """
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    if (seconds := _number(value)) is not None:
        return seconds
    text = value.strip().lower() if isinstance(value, str) else ""
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        days, hours, minutes, rest = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60.0 + rest
    part = _NUMBER + r" *(min|ms|[dhms]) *"
    if re.fullmatch(f"(?:{part})+", text):
        return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(part, text))
    raise ValueError(f'cannot read {value!r} as a time; write "90s", "1h30m" or "01:30:00"')


def format_size(size: float) -> str:
    """
    >>> format_size(1536 * 1024**2)
    '1.5GiB'
    """
    unit = "B"
    for larger in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        if size < 1024:
            break
        size, unit = size / 1024, larger
    return f"{round(size, 1):g}{unit}"


def format_duration(seconds: float) -> str:
    """
    >>> format_duration(0.52), format_duration(75), format_duration(5400)
    ('0.5s', '1m15s', '1h30m')
    """
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def counted(number: float, noun: str) -> str:
    """
    >>> counted(1, "job"), counted(1200, "job")
    ('1 job', '1,200 jobs')
    """
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"
