"""Turns EC2's error codes into the reason why a launch fell short."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["capacity", "quota", "setting", "service"]

NO_ANSWER = "NoAnswer"
SPENT_TOKEN = "IdempotentInstanceTerminated"
"""EC2's answer to a repeated request, if an instance that the first one gave has ended."""
OTHER_REQUEST = "IdempotentParameterMismatch"
"""EC2's answer to a token that it has seen with another request."""
CONFIG_CHANGED = "ConfigChanged"

_CAPACITY = {
    "ReservationCapacityExceeded",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
}
_SERVICE = {
    NO_ANSWER,
    SPENT_TOKEN,
    CONFIG_CHANGED,
    "InternalError",
    "InternalFailure",
    "RequestLimitExceeded",
    "RequestResourceCountExceeded",
    "ServerInternal",
    "ServiceUnavailable",
    "Unavailable",
}
_MOST_TELLING_FIRST = ("quota", "capacity", "setting", "service")


@dataclass(frozen=True)
class Shortfall:
    """Why a launch gave fewer instances than were asked for.

    `kind` is "capacity" (EC2 has none now), "quota" (the account's limit), "setting" (a wrong
    config, template or permission) or "service" (EC2 was slow, busy or out of reach).

    >>> print(Shortfall("quota", "VcpuLimitExceeded", "Your limit is 32 vCPUs."))
    quota (VcpuLimitExceeded): Your limit is 32 vCPUs.
    """

    kind: Kind
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind} ({self.code}): {self.message}"


def explain(errors: Sequence[tuple[str, str]]) -> Shortfall:
    """Choose among a launch's (code, message) pairs. A fleet has one for each type and subnet."""
    if not errors:  # how RunInstances says that it had only some
        return Shortfall("capacity", "PartialLaunch", "EC2 launched fewer than were asked for")
    # UnfulfillableCapacity only says that the minimum was missed; another error says why.
    code, message = min(
        errors,
        key=lambda e: (e[0] == "UnfulfillableCapacity", _MOST_TELLING_FIRST.index(_kind(e[0]))),
    )
    if others := sorted({other for other, _ in errors} - {code}):
        message += f" (also {', '.join(others)})"
    return Shortfall(_kind(code), code, message)


def kind_of_end(state_reason: str) -> Kind:
    """Whose fault it is that an instance ended as it started.

    >>> kind_of_end("Client.VolumeLimitExceeded"), kind_of_end("Server.SpotInstanceTermination")
    ('quota', 'capacity')
    """
    if "Capacity" in state_reason or "Spot" in state_reason:
        return "capacity"
    if state_reason.endswith("LimitExceeded"):
        return "quota"
    # Such as a disk whose encryption key may not be used.
    return (
        "setting" if state_reason.startswith(("Client.Internal", "Client.Invalid")) else "service"
    )


def _kind(code: str) -> Kind:
    if code in _CAPACITY or code.startswith("Insufficient"):
        return "capacity"
    if code in _SERVICE or code.isdigit():  # a bare HTTP status comes from a proxy or a gateway
        return "service"
    if code.endswith(("LimitExceeded", "CountExceeded")):
        return "quota"
    return "setting"
