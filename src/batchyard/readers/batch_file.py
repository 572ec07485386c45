"""The shape of a batch file. These types check a file, and the JSON Schema is made of them."""

# ruff: noqa: RUF012 - msgspec copies an empty default for each instance

from typing import Annotated, Any, Literal, TypeVar

from msgspec import field

from batchyard.core.errors import InvalidInput
from batchyard.readers.nodes import Faults, Node, Sizes
from batchyard.readers.typed import Checker, Record, Text, WithOptions, json_schema

VERSION = "1"
_Item = TypeVar("_Item")

Names = Text | list[Text]
Condition = Text | dict[str, Names]


class Is(Record):
    value: Annotated[Text, "The value that the other job's column must have."] = field(name="is")


Columns = Text | list[Text] | dict[str, Text | Is] | None
By = Annotated[Columns, "The columns on which the two agree, or {its column: this one's column}."]
MayNotMatch = Annotated[bool, "Whether it is all right that nothing matches."]
When = Annotated[Condition, "A true value, or columns and params with the values to match."]
Unless = Annotated[Condition, "As when, but for what is left out."]
Suffixes = Annotated[list[Text], "Makes it a group: the endings of the files that belong to it."]
MayBeAbsent = Annotated[bool, "Whether it may be absent."]


class InputFile(Record):
    path: Annotated[Text, "A file, or with a trailing slash a directory."]
    suffixes: Suffixes = []
    optional: Annotated[
        bool | Literal["empty"], "Whether it may be absent. With empty, only if its cell is."
    ] = False


class ModuleInput(Record):
    name: Annotated[Text, "One of the inputs that this file declares."] = field(name="input")


class PathFile(Record):
    path: Annotated[Text, "A file, or with a trailing slash a directory."]
    suffixes: Suffixes = []
    optional: MayBeAbsent = False


class TempFile(Record):
    temp: Annotated[Text, "The name of an output that stays in the workdir."]
    suffixes: Suffixes = []
    optional: MayBeAbsent = False


class From(Record):
    source: Annotated[
        Names, "JOB.OUTPUT, from the one job that matches. Of a list, the first that has one."
    ] = field(name="from")
    by: By = None
    optional: MayNotMatch = False


class All(Record):
    source: Annotated[
        Names, "JOB.OUTPUT, from every job that matches. Of a list, the first that has each row."
    ] = field(name="all")
    by: By = None
    optional: MayNotMatch = False


class FilesFrom(Record):
    source: Annotated[Text, "JOB.OUTPUT: a directory that a job makes."] = field(name="from")
    by: By = None
    glob: Annotated[Text, "Which of the directory's files."] = Text("*")
    optional: MayNotMatch = False


class SheetFrom(Record):
    source: Annotated[Text, "JOB.OUTPUT: a sheet that a job makes."] = field(name="from")
    by: By = None
    optional: MayNotMatch = False


class SheetFile(Record):
    sheet: Annotated[Text | SheetFrom | ModuleInput, "A CSV, TSV, xlsx or JSON Lines file."]
    columns: Annotated[Names, "The columns to read; without a header, their names in order."] = []
    header: Annotated[bool, "Whether the sheet has a row that names its columns."] = True


class EachRow(SheetFile):
    join: Annotated[
        Text | SheetFile | list[Text | SheetFile], "Sheets that have one partner for each row."
    ] = []
    by: Annotated[
        Text | list[Text] | dict[str, Text] | None,
        "The columns to join on, or {the other sheet's column: this one's}.",
    ] = None
    where: Annotated[Condition, "Keeps the rows that match, as when does."] = {}
    distinct: Annotated[Names, "A job for each combination of these columns instead."] = []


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
Input = Text | InputFile | From | All | ModuleInput
Output = Text | PathFile | TempFile


class Entry(WithOptions):
    """What stands under one name in `jobs`: a job, or with `each` a job for each row."""

    aliases = dict.fromkeys(("command", "cmd", "script"), "run") | {
        "foreach": "each",
        "if": "when",
        "cpus": "cpu",
        "maxRetries": "retries",
        "singularity": "image",
    }
    advice = {
        "resources": "write cpu, memory, time, disk and gpus as keys of the job, as in memory: 8GiB",
        "envmodules": "load them under setup, as in setup: module load samtools",
        "where": "on a job it is called when; where belongs inside {sheet: ...}",
        "publishDir": "an output is published at its path, unless it is written {temp: NAME}",
        "errorStrategy": "use retries, retry_on and allow_failure",
        "benchmark": "every job is measured; `batchyard report` shows the figures",
        "wildcard_constraints": "there are no wildcards; choose rows with each, where and when",
    }

    run: Annotated[Text | None, "A shell script. Values reach it as variables."] = None
    python: Annotated[Text | None, "module:function, in place of run."] = None
    each: Annotated[Source | list[Source], "What to make a job for. A list is a product."] = []
    when: When = {}
    unless: Unless = {}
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


class Param(Record):
    aliases = {"description": "help", "enum": "choices"}
    advice = {"": "a mapping declares a param, so nested values go under default"}

    default: Annotated[Node, "Text, a list, or a mapping of nested values."] = field(
        default_factory=lambda: Node(None)
    )
    type: Annotated[
        Literal[
            "text", "int", "float", "bool", "list", "str", "string", "integer", "number", "boolean"
        ]
        | None,
        "What a value must look like.",
    ] = None
    choices: Annotated[list[Text], "The values that it may have."] = []
    help: Annotated[Text, "What `batchyard run FILE --help` says of it."] = Text()


class DeclaredInput(Record):
    help: Annotated[Text, "What the input is."] = Text()
    optional: Annotated[bool, "Whether the caller may leave it out."] = False


class Include(Record):
    file: Annotated[Text, "A batch file, whose path starts at this file's folder."]
    params: Annotated[dict[str, Node], "Values for its params."] = {}
    inputs: Annotated[dict[str, Input | list[Input]], "The inputs that it declares."] = {}
    when: When = {}
    unless: Unless = {}


class BatchFile(Record):
    aliases = dict.fromkeys(("steps", "tasks", "rules", "processes"), "jobs") | {
        "config": "params",
        "modules": "include",
    }
    advice = {
        "configfile": "declare its values under params, and pass the file as --params FILE",
        "container": "write defaults: {image: NAME}",
        "profiles": "write them as targets in batchyard.toml, and choose one with --on",
    }

    jobs: Annotated[dict[str, Entry], "The jobs, by name."] = {}
    name: Annotated[Text | None, "The batch's name. By default, the file's."] = None
    params: Annotated[
        dict[str, Text | list[Text] | Param | None],
        "Values for any job. -p NAME=VALUE and --params FILE replace them.",
    ] = {}
    include: Annotated[dict[str, Text | Include], "Other files' jobs, as NAME/JOB."] = {}
    inputs: Annotated[
        list[Text] | dict[str, Text | DeclaredInput | None],
        "What a file that includes this one must give it.",
    ] = []
    defaults: Annotated[Defaults | None, "Options for jobs that do not set them."] = None
    version: Annotated[Text, "The version of this format."] = Text(VERSION)


def as_list(items: _Item | list[_Item]) -> list[_Item]:
    return items if isinstance(items, list) else [items]


def read_batch_file(path: str, faults: Faults, sizes: Sizes | None = None) -> BatchFile:
    """The file as far as it is sound. What is not goes to `faults`."""
    from batchyard.readers.yaml_tree import read_yaml

    tree = read_yaml(path, faults, sizes=sizes)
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
    # Without its default, a refused param would be at fault again wherever it is set or used.
    if found is None or any(
        isinstance(param, Param) and param.damaged and param.default.value is None
        for param in found.params.values()
    ):
        raise InvalidInput(*faults.take())
    if not found.jobs and not found.include and not found.damaged:
        if "jobs" not in tree.value:
            raise faults.fatal(tree.line, "the file needs the key jobs")
        raise faults.fatal(tree.value["jobs"].line, "jobs is empty; add one")
    return found


def schema() -> dict[str, Any]:
    either = [{"required": ["jobs"]}, {"required": ["include"]}]
    return json_schema(BatchFile, "batchyard batch file") | {"anyOf": either}
