"""What an attempt is told and what it reports: JSON, the same on every back end.

A location is a URL, or an absolute path for a file that the machine can see. A key whose value
would be the default is left out. The runtime imports this module for type checking only.
"""

from typing import Any, Literal, NotRequired, TypedDict


class Keyed(TypedDict):
    """A dict, whose keys may be numbers."""

    keys: list[str | int]
    items: list[str | None]


Value = str | list[str | None] | Keyed | None


class Result(TypedDict):
    """A pickled return value: in base64 if it is small, else the blob named by its digest."""

    digest: str
    data: NotRequired[str]


class Call(TypedDict):
    function: str
    """The key of a blob."""
    arguments: str
    """A pickle, in base64."""
    results: NotRequired[list[Result | None]]
    initializer: NotRequired[tuple[str, str]]
    """The `function` and `arguments` of a call that each process makes once, before any other."""
    shared: NotRequired[list[str]]
    """On another machine: the keys of the modules and large values that it reads."""
    blobs: str
    root: str
    python: str
    version: str
    own_packages: NotRequired[bool]
    """Whether the driver's installed packages are to stay out of its sight."""


class Mount(TypedDict):
    source: str
    name: NotRequired[str]
    """The variable that says where it is."""
    path: NotRequired[str]
    """In the container."""
    read_only: NotRequired[bool]
    cwd: NotRequired[str]
    """The job starts in this mount, at this relative path."""


class Conda(TypedDict):
    """A conda environment that the driver has built."""

    prefix: str
    platform: str
    archive: NotRequired[str]
    """Where the driver has packed it, for a machine that cannot see its files."""
    unfinished: NotRequired[bool]
    """Whether the driver, on another platform, may have left its post-link scripts to a job."""
    library: NotRequired[str]
    """For a call outside a container: a folder with only our runtime and cloudpickle."""


class Provisions(TypedDict, total=False):
    """What `supervisor` gets for an attempt, on the machine that runs it."""

    image: str
    cwd: str
    """A folder of the image."""
    engines: list[str]
    """To try, in this order."""
    engine_args: list[str]
    ports: list[str]
    scratch_mount: str
    confined: bool
    """Whether the provider holds the attempt to its cores and memory."""
    images: str
    """The folder for Apptainer's."""
    conda: Conda
    requirements: list[str]
    """With `constraints`: the lines of pip's files of those names."""
    constraints: list[str]
    locked: dict[str, str]
    """The version of each package that they must come to."""
    packages: str
    """The folder to install them under."""
    cloudpickle: str
    """The folder of the driver's."""
    blobs: list[str]
    """The keys of all that a call reads, but for other jobs' results."""
    mounts: list[Mount]
    secrets: dict[str, str]
    """For each variable or path, a reference. A value is never in an attempt."""
    placed: str
    """Where a provider has started the image and made the mounts: "" if this is its container,
    else the folder in which to meet that."""


class Staging(TypedDict):
    """What an attempt with URLs among its `reads`, `files` or `checkpoint` needs to move them."""

    buckets: NotRequired[dict[str, dict[str, object]]]
    """Their settings. No credential is among them."""
    libraries: NotRequired[list[str]]
    """Folders in which to look for the SDKs."""
    cache: NotRequired[str]
    """A folder for downloads, which attempts share. The driver empties it."""
    outputs: NotRequired[list[str | None]]
    """For each of `makes`: the private URL to upload it to, if any."""
    logs: NotRequired[str]
    """The URL to copy its logs to."""
    interval: NotRequired[float]
    """Seconds between syncs of its checkpoint."""
    sources: NotRequired[dict[str, str]]
    """Only on a machine that cannot see the driver's files or another cloud's: a copy of each."""
    blobs: NotRequired[str]
    """On such a machine, the URL of the blobs that its call reads and makes."""


class Late(TypedDict):
    """What an attempt hashes while its job runs."""

    folder: str
    """Where the attempts of a run share that work."""
    paths: dict[str, tuple[str, str]]
    """By location: a stamp, and what stands for the digest. Not all need be among its `reads`."""


class Orders(TypedDict):
    """What the elements of an array are told, where its folder is in a bucket."""

    array: str
    runtime: str
    """The URL of the archive that holds it."""
    bucket: dict[str, object]
    """The settings of the workdir's."""
    index: str
    """The variable in which the provider gives the index."""
    volume: str
    """The folder to work in, which a stager shares with its job."""
    own_volume: NotRequired[bool]
    """No other element sees it."""
    identity: NotRequired[tuple[str, str]]
    """For messages: who the job acts as, and how that is given access to a bucket."""
    grace: float
    start_wait: float
    gpus: NotRequired[int]
    cancel_gap: NotRequired[float]
    """Seconds between looks for a marker, where the provider cannot cancel one element."""
    exit_zero: NotRequired[bool]
    """Hide a job's failure from the provider, which would hold it against the others."""


class Pull(TypedDict):
    """Makes an attempt a worker, which runs others within its `cpu`, `memory` and `time`."""

    pool: str
    """The location of the folder that `protocol.pools` describes."""
    queue: dict[str, Any]
    """An address for `queues.connect`."""
    idle: float
    """After so many seconds without work it leaves."""
    lease: float
    """After so many without a report that arrived, its attempts are no longer its own."""


class Attempt(TypedDict):
    format: int
    key: str
    job: str
    folder: str
    """For its logs and, after a failure, its files. It is made only if there is something."""
    retry: NotRequired[int]
    """How many of the job's own failures came before it."""
    home: NotRequired[str]
    """How the paths of its scratch and output folders begin: the same in each attempt of a job."""
    verbose: NotRequired[bool]
    """Whether to log its steps."""
    after_void: NotRequired[bool]
    """Whether the attempt before it was void, as an input had changed."""
    script: NotRequired[str]
    call: NotRequired[Call]
    inputs: NotRequired[dict[str, Value]]
    params: NotRequired[dict[str, Value]]
    outputs: NotRequired[dict[str, Value]]
    """Paths relative to a private folder of the runtime's choosing."""
    reads: NotRequired[list[tuple[str, str, str]]]
    """Each single input: location, stamp and digest, or what stands for a late digest."""
    late: NotRequired[Late]
    walked: NotRequired[list[str]]
    """The directories among its `reads` that the driver checks once it has ended."""
    files: NotRequired[list[tuple[str, str, str]]]
    """What to copy to the scratch folder: location, relative path and digest."""
    makes: NotRequired[list[tuple[str, bool | None, bool]]]
    """Each single output: relative path, whether a directory (None: either), whether optional."""
    cpu: int
    """In thousandths, for all its ranks together."""
    ranks: NotRequired[int]
    allocation: NotRequired[tuple[int, int, str]]
    """Added on a Slurm node: how many nodes and ranks it was given, and the first node's name."""
    file_wait: NotRequired[float]
    """Added on the first of several nodes: for how long the others wait for its files."""
    unmasked: NotRequired[bool]
    """Added on a node: `CUDA_VISIBLE_DEVICES` is to stay as the provider left it."""
    memory: NotRequired[int]
    devices: NotRequired[list[str]]
    time: NotRequired[float]
    env: NotRequired[dict[str, str]]
    setup: NotRequired[str]
    shell: NotRequired[str]
    strict: NotRequired[bool]
    stage_in: NotRequired[str]
    isolate: NotRequired[bool]
    """Whether its call gets a process of its own."""
    cwd: NotRequired[str]
    checkpoint: NotRequired[str]
    provisions: NotRequired[Provisions]
    staging: NotRequired[Staging]
    pull: NotRequired[Pull]


Status = Literal[
    "ok",
    "exit",
    "timeout",
    "memory",
    "missing-output",
    "setup",
    "preempted",
    "lost",
    "cancelled",
    "killed",  # cancelled, but not by a driver
    "void",  # an input changed under it
    "unstarted",
    "withdrawn",  # by its future, before it was submitted
]


class Outcome(TypedDict):
    format: int
    key: str
    status: Status
    started: NotRequired[float]
    seconds: NotRequired[float]
    cpu_seconds: NotRequired[float]
    machine: NotRequired[tuple[str, str]]
    """The host's name and its platform."""
    peak_memory: NotRequired[int]
    granted: NotRequired[dict[str, object]]
    """To its container: `engine`, `image` as the engine knows it, `cpu`, `memory` and `devices`."""
    outputs: NotRequired[list[tuple[str, str] | None]]
    """For each of `makes`: location and digest."""
    private: NotRequired[str]
    """The folder of those outputs. Removing it frees its path for the job's next attempt."""
    stamps: NotRequired[dict[str, str]]
    """For each of those locations that is a URL or large, what vouches for the digest."""
    digests: NotRequired[dict[str, tuple[str, str]]]
    """By location, stamp and digest: of its `late` paths, and of large members that it read."""
    since: NotRequired[tuple[int, float]]
    """When its inputs were in place, in nanoseconds, and how many of its `seconds` had passed.

    With a directory input, that time is by the file system's clock."""
    unchecked: NotRequired[bool]
    """Whether its attempt has `walked`, so that it counts only once the driver has checked those."""
    result: NotRequired[Result]
    strays: NotRequired[dict[str, str]]
    """Digests of the user's source files that a function imported from outside its snapshot."""
    packages: NotRequired[dict[str, str]]
    """The version of each installed distribution that a function imported."""
    steps: NotRequired[list[str]]
    """The log of a `verbose` attempt, as in the file `steps` of its folder."""
    installed: NotRequired[dict[str, str]]
    """The version of each package that its `requirements` came to."""
    warnings: NotRequired[list[str]]
    """Sentences about the job, which the driver shows after its name."""
    unloadable: NotRequired[int]
    """Which of its call's `results` could not be loaded."""
    left: NotRequired[str]
    """The name of a file that a function made in its scratch folder, and left there."""
    logged: NotRequired[bool]
    """Whether it printed anything."""
    exit_code: NotRequired[int]
    message: NotRequired[str]
    stderr: NotRequired[str]
    """The start and the end of it."""
    exception: NotRequired[str]
    """A pickle, in base64."""
    traceback: NotRequired[str]
    provisional: NotRequired[bool]
    """Whether the provider may know better why it failed."""
    needs_own_job: NotRequired[bool]
    """Whether its job's next attempt is to run outside a worker, where a memory kill is its own."""
    was_idle: NotRequired[bool]
    """Whether a worker left because its queue had nothing for it."""
    provider_id: NotRequired[str]
    """Only within the driver: the id of its job at the provider, or of its worker's."""
    lacks_program: NotRequired[bool]
    """Only within the driver: its container did not find the command that starts our runtime."""
    traces: NotRequired[list[str]]
    """The names of what was copied to its `staging`'s `logs`."""


class Wait(TypedDict):
    """Says why an attempt has not started, in its provider's words."""

    key: str
    reason: str
    provider_id: NotRequired[str]


class Start(TypedDict):
    """Says that an attempt is running. A short attempt reports only its outcome."""

    key: str
    started: float
    provider_id: NotRequired[str]
    pid: NotRequired[int]
    ticks: NotRequired[int]
    """The process began no later than this, which tells it from a later one with its id."""
    moved: NotRequired[tuple[int, int]]
    """While it stages in or out: so many bytes of so many."""
