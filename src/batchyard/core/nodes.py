"""What the state machine keeps of each job, and the decisions that it is told of."""

from enum import Enum, auto

from msgspec import Struct

from .pool import Demand
from .retries import Budget
from .states import State


class Phase(Enum):
    """Where a job stands inside the machine."""

    BLOCKED = auto()
    """A parent has not settled."""
    CHECKING = auto()
    """The driver is finding out whether it must run."""
    READY = auto()
    """Waiting for room on its target."""
    PAUSED = auto()
    """Waiting out the pause before a retry."""
    SUBMITTED = auto()
    """It has an attempt whose outcome will count."""
    CLEARING = auto()
    """Waiting for an attempt that was given up to end."""
    PUBLISHING = auto()
    SETTLED = auto()


class Decision(Enum):
    """The driver's answer to `CheckReuse`."""

    REUSE = auto()
    ADOPT = auto()
    """The attempt that an earlier driver left is still the right one."""
    RUN = auto()
    REPEAT = auto()
    """It must run although nothing changed, so it will probably make the same bytes."""
    FAIL = auto()
    """It cannot be run."""


class Attempt(Struct, gc=False):
    """A job's open attempt, and the room that it holds."""

    key: str
    target: str
    demand: Demand
    devices: tuple[str, ...]
    given_up: bool = False
    status: str | None = None
    """How it ended, or None while it holds its room."""
    peak_memory: int = 0
    exit_code: int | None = None


class JobNode(Struct, gc=False):
    """All that the machine knows of one job."""

    target: str
    demand: Demand
    priority: float
    unsettled_parents: int = 0
    phase: Phase = Phase.BLOCKED
    state: State = State.WAITING
    """What it last settled in."""
    attempt: Attempt | None = None
    budget: Budget | None = None
    parent_failed: bool = False
    """A parent failed, or was skipped or cancelled."""
    tolerated: bool = False
    """It did not succeed, and `allow_failure`, its own or an ancestor's, makes that all right."""
    then: State | None = None
    """The state to settle in once the attempt is gone. None: it is to run."""
