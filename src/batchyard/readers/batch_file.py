"""The shape of a batch file. These types check a file, and the JSON Schema is made of them."""

# ruff: noqa: RUF012 - msgspec copies an empty default for each instance

from typing import Annotated, Any

from msgspec import field

from batchyard.core.errors import InvalidInput
from batchyard.readers.nodes import Faults
from batchyard.readers.typed import Checker, Record, Text, WithOptions, json_schema

VERSION = "1"

Names = Text | list[Text]
By = Annotated[
    Text | list[Text] | dict[str, Text] | None,
    "The columns on which the two jobs agree, or {its column: this job's column}.",
]
Suffixes = Annotated[list[Text], "Makes it a group: the endings of the files that belong to it."]
MayBeAbsent = Annotated[bool, "Whether it may be absent."]


class PathFile(Record):
    path: Annotated[Text, "A file, or with a trailing slash a directory."]
    suffixes: Suffixes = []
    optional: MayBeAbsent = False


class TempFile(Record):
    temp: Annotated[Text, "The name of an output that stays in the workdir."]
    suffixes: Suffixes = []
    optional: MayBeAbsent = False


class From(Record):
    source: Annotated[Text, "JOB.OUTPUT, from the one job that matches."] = field(name="from")
    by: By = None


class All(Record):
    source: Annotated[Text, "JOB.OUTPUT, from every job that matches."] = field(name="all")
    by: By = None


class FilesFrom(Record):
    source: Annotated[Text, "JOB.OUTPUT: a directory that a job makes."] = field(name="from")
    by: By = None
    glob: Annotated[Text, "Which of the directory's files."] = Text("*")


class EachRow(Record):
    sheet: Annotated[Text, "A CSV, TSV, xlsx or JSON Lines file: a job for each row."]
    distinct: Annotated[Names, "A job for each combination of these columns instead."] = []
    columns: Annotated[Names, "The columns to read; without a header, their names in order."] = []
    header: Annotated[bool, "Whether the sheet has a row that names its columns."] = True


class EachIndex(Record):
    count: Annotated[Text, "This many jobs, with $index from 0."]
    variable: Annotated[Text, "Another name for $index."] = field(name="as", default=Text("index"))


class EachFile(Record):
    files: Annotated[Names | FilesFrom, "A job for each file that matches, with $file and $stem."]
    variable: Annotated[Text, "$NAME and $NAME_stem in place of $file and $stem."] = field(
        name="as", default=Text("file")
    )


class EachPoint(Record):
    grid: Annotated[dict[str, Names], "A job for each combination of these values."]


Source = Text | EachRow | EachIndex | EachFile | EachPoint
Input = Text | PathFile | From | All
Output = Text | PathFile | TempFile


class Entry(WithOptions):
    """What stands under one name in `jobs`: a job, or with `each` a job for each row."""

    aliases = dict.fromkeys(("command", "cmd", "script"), "run") | {"foreach": "each"}

    run: Annotated[Text | None, "A shell script. Values reach it as variables."] = None
    python: Annotated[Text | None, "module:function, in place of run."] = None
    each: Annotated[Source | list[Source], "What to make a job for. A list is a product."] = []
    name: Annotated[Text | None, "A pattern for the jobs' names, such as align/{sample}."] = None
    inputs: Annotated[dict[str, Input | list[Input]], "Files that the job reads."] = {}
    outputs: Annotated[dict[str, Output | list[Output]], "Files that the job makes."] = {}
    params: Annotated[
        dict[str, Text | list[Text] | From | All | dict[str, Text]],
        "Values that always reach the job. from and all give Python jobs' return values.",
    ] = {}
    uses: Annotated[Names, "Columns and params that reach the job though it names none."] = []
    log: Annotated[Text | None, "A file for what the job prints, also when it fails."] = None
    after: Annotated[Names, "Jobs that must finish first."] = []


class Defaults(WithOptions):
    """Options for every job that does not set them."""


class BatchFile(Record):
    aliases = dict.fromkeys(("steps", "tasks", "rules"), "jobs")

    jobs: Annotated[dict[str, Entry], "The jobs, by name."]
    name: Annotated[Text | None, "The batch's name. By default, the file's."] = None
    params: Annotated[
        dict[str, Text | list[Text] | None], "Values for any job. -p NAME=VALUE replaces one."
    ] = {}
    defaults: Annotated[Defaults | None, "Options for jobs that do not set them."] = None
    version: Annotated[Text, "The version of this format."] = Text(VERSION)


def read_batch_file(path: str, faults: Faults) -> BatchFile:
    """The file as far as it is sound. What is not goes to `faults`."""
    from batchyard.readers.yaml_tree import read_yaml

    tree = read_yaml(path, faults)
    if not isinstance(tree.value, dict):
        raise faults.fatal(
            tree.line, 'not a batch file, which has "jobs:" at the top; `batchyard init` writes one'
        )
    if (version := tree.value.get("version")) and version.value not in (VERSION, f"{VERSION}.0"):
        raise faults.fatal(
            version.line,
            f"this batchyard reads only version {VERSION} of batch files; upgrade it",
        )
    found: BatchFile | None = Checker(faults).convert(tree, BatchFile, "the file")
    if found is None:
        raise InvalidInput(*faults.take())
    if not found.jobs and not found.damaged:
        raise faults.fatal(tree.value.get("jobs", tree).line, "jobs is empty; add one")
    return found


def schema() -> dict[str, Any]:
    return json_schema(BatchFile, "batchyard batch file")
