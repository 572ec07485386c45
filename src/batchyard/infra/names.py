"""The names of a stack's parts, and CloudFormation's ways to refer to them.

Unless they are chosen, names follow from the prefix, account and region, so a target
outlives `down` and the next `up`.
"""

from typing import Any

Json = dict[str, Any]

WORK = "work"
LOG_GROUP = "/batchyard/"
TAG = "batchyard:stack"


def role_name(prefix: str, role: str, region: str) -> str:
    """IAM's names are shared by all regions.

    >>> role_name("lab", "job", "eu-west-1")
    'lab-job-eu-west-1'
    """
    return f"{prefix}-{role}-{region}"


def ref(name: str) -> Json:
    return {"Ref": name}


def sub(text: str) -> Json:
    return {"Fn::Sub": text}


def attribute(name: str, which: str) -> Json:
    return {"Fn::GetAtt": [name, which]}
