"""Reads the secrets that an attempt refers to, and hands them over as variables or files."""

from __future__ import annotations

import os
import stat

from ..base import files
from ..base.errors import FailAttempt
from .order import digest_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .order import Order

_LARGEST = 1 << 20
_LARGEST_VARIABLE = 100_000
_PATIENCE = 60
MOUNTED = "/run/batchyard-given"
"""Where a provider may mount secrets in place of setting variables, under the variables' names.
It then also mounts those with an absolute path at that path."""
_IN_CONTAINER = "/run/batchyard-secrets"


def is_file(name: str) -> bool:
    """Whether a secret of this name is delivered as a file, and not as a variable."""
    return "/" in name or "." in name


def secret_variable(reference: str) -> str:
    """Where a provider that reads secrets itself is to put one, for us to hand on."""
    return f"BATCHYARD_SECRET_{digest_of(reference)[:12].upper()}"


def _from_environment(variable: str) -> bytes:
    if variable not in os.environ:
        raise ValueError(f"the variable {variable} is not set where the job runs")
    return os.fsencode(os.environ[variable])


def _from_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_LARGEST + 1)


def _from_aws(name: str) -> bytes:
    import boto3

    parts = name.split(":")
    is_arn = parts[0] == "arn" and len(parts) > 5
    region = parts[3] if is_arn else os.environ.get("AWS_REGION")
    if is_arn and parts[2] == "ssm":
        store = boto3.client("ssm", region_name=region)
        text: str = store.get_parameter(Name=name, WithDecryption=True)["Parameter"]["Value"]
        return text.encode()
    secret = boto3.client("secretsmanager", region_name=region).get_secret_value(SecretId=name)
    value: bytes = secret.get("SecretBinary") or secret["SecretString"].encode()
    return value


def version_name(name: str, project: str | None) -> str:
    """The full name of a version in Google's Secret Manager.

    >>> version_name("token", "p")
    'projects/p/secrets/token/versions/latest'
    """
    if not name.startswith("projects/"):
        if not project:
            raise ValueError(
                f"no project is set; write gcp:projects/PROJECT/secrets/{name}, "
                "or set GOOGLE_CLOUD_PROJECT"
            )
        name = f"projects/{project}/secrets/{name}"
    return name if "/versions/" in name else f"{name}/versions/latest"


def _from_gcp(name: str) -> bytes:
    from binascii import a2b_base64

    import google.auth
    from google.auth.transport.requests import AuthorizedSession
    from requests.adapters import HTTPAdapter
    from urllib3 import Retry

    # One request is not worth the weight of Secret Manager's own client, which brings gRPC.
    credentials, project = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    name = version_name(name, os.environ.get("GOOGLE_CLOUD_PROJECT") or project)
    endpoint = os.environ.get(
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_SECRETMANAGER", "https://secretmanager.googleapis.com"
    )
    session = AuthorizedSession(credentials)
    retries = Retry(4, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
    session.mount(endpoint, HTTPAdapter(max_retries=retries))
    answer = session.get(f"{endpoint.rstrip('/')}/v1/{name}:access", timeout=_PATIENCE)
    if not answer.ok:
        raise ValueError(answer.json()["error"]["message"])
    return a2b_base64(answer.json()["payload"].get("data", ""))


_READERS = {"env": _from_environment, "file": _from_file, "aws": _from_aws, "gcp": _from_gcp}


def _read(name: str, reference: str, is_placed: bool) -> bytes:
    kind, _, source = reference.partition(":")
    if is_placed:
        kind, source = "env", secret_variable(reference)
    elif kind not in _READERS:
        raise FailAttempt("setup", f'its secret "{name}" ({reference}) exists only in its cluster')
    try:
        is_mounted = is_placed and os.path.isdir(MOUNTED)
        value = _from_file(f"{MOUNTED}/{source}") if is_mounted else _READERS[kind](source)
        if len(value) > (most := _LARGEST if is_file(name) else _LARGEST_VARIABLE):
            raise ValueError(f"it is over {most:,} bytes")
        if b"\0" in value and not is_file(name):
            raise ValueError("it holds a NUL byte, which a variable cannot; deliver it as a file")
    except Exception as error:  # noqa: BLE001 (each SDK has errors of its own)
        raise FailAttempt(
            "setup", f'cannot read its secret "{name}" ({reference}): {error}'
        ) from None
    # Editors end a file with a line break, which is no part of a token.
    return value.rstrip(b"\r\n") if kind == "file" and not is_file(name) else value


def _with_members(wanted: dict[str, str]) -> dict[str, str]:
    """With one secret for each file in place of a secret that is a directory."""
    found = {}
    for name, reference in wanted.items():
        kind, _, source = reference.partition(":")
        if not (kind == "file" and is_file(name) and os.path.isdir(source)):
            found[name] = reference
            continue
        for member, status in files.walk(source):
            if stat.S_ISREG(status.st_mode):
                found[f"{name}/{member}"] = f"file:{source}/{member}"
    return found


def private_folder(order: Order) -> str:
    """In memory where the machine allows it, and never in the workdir."""
    if sidecar := order.provisions.get("placed"):
        os.mkdir(folder := f"{sidecar}/secrets")  # All else is out of the job's sight.
        return folder
    places = ("/dev/shm", os.environ.get("TMPDIR", ""), "/tmp")
    parent = next(place for place in places if os.access(place, os.W_OK | os.X_OK))
    folder = f"{os.path.realpath(parent)}/batchyard-secrets-{os.urandom(8).hex()}"
    order.undo.note("remove", folder)
    os.mkdir(folder, 0o700)
    return folder


def deliver(order: Order) -> tuple[dict[str, str], dict[str, str]]:
    """The secret variables; and for each path at which a container needs a secret, its file."""
    wanted, is_placed = order.provisions.get("secrets", {}), "placed" in order.provisions
    values = {}
    for name, reference in _with_members(wanted).items():
        try:
            values[name] = _read(name, reference, is_placed)
        except FailAttempt as refusal:
            order.do_without(refusal)
    order.secrets = list(values.values())
    order.tell(secrets=[os.fsdecode(value) for value in values.values()])
    variables, places, folder = {}, {}, ""
    is_bound = "image" in order.provisions and not is_placed
    mode = 0o444 if order.provisions.get("placed") else 0o400
    for number, (name, value) in enumerate(values.items()):
        if not is_file(name):
            variables[name] = os.fsdecode(value)
            continue
        if is_placed and os.path.isabs(name) and os.path.isdir(MOUNTED):
            continue
        folder = folder or private_folder(order)
        path = f"{folder}/{number}"
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(value)
        # A link, so that a scratch folder that is kept holds no copy.
        seen_at = name if os.path.isabs(name) else f"{_IN_CONTAINER}/{number}"
        if is_bound or os.path.isabs(name):
            places[seen_at] = path
        if not os.path.isabs(name):
            link = f"{order.scratch}/{name}"
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(seen_at if is_bound else path, link)
    return variables, places
