"""What the state machine asks the driver to do. A job is its index in the graph."""

from msgspec import Struct

from .pool import Demand
from .states import State


class CheckReuse(Struct, gc=False):
    """Find out whether the job must run, and answer with `Machine.decided`."""

    job: int


class Submit(Struct, gc=False):
    """Record the attempt, then start it. Answer with `Machine.ended`."""

    job: int
    key: str
    demand: Demand
    devices: tuple[str, ...]
    retry: int = 0
    """How many of the job's own failures came before it in this run."""


class Cancel(Struct, gc=False):
    """End the attempt. Answer with `Machine.ended` when it is gone."""

    job: int
    key: str


class Publish(Struct, gc=False):
    """Put the attempt's outputs in their places, and answer with `Machine.published`."""

    job: int
    key: str


class Close(Struct, gc=False):
    """Record that the attempt is over and will not be published."""

    job: int
    key: str


class Settled(Struct, gc=False):
    """Record the job's state: its last in this run, unless it is `Reopened`."""

    job: int
    state: State


class Reopened(Struct, gc=False):
    """A job that was done waits again, because it or an ancestor must remake a `Temp`."""

    job: int


Instruction = CheckReuse | Submit | Cancel | Publish | Close | Settled | Reopened
