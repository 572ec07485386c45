"""Writes the flags in docs/reference/commands.md from `--help`: `python command_reference.py`."""

import inspect
from pathlib import Path

import click

from batchyard import cli
from batchyard.core.options import OPTIONS

PAGE = Path(__file__).parents[2] / "docs/reference/commands.md"
START, END = "<!-- generated from --help -->\n", "<!-- end of what is generated -->\n"
OWN_PAGES = {
    "infra": "targets/aws-setup.md",
    "fleet": "targets/fleet.md",
    "gbatch": "guides/gbatch.md",
}
"""The commands whose flags are described on a page of their own."""
EVERYWHERE = ("--help", "--verbose")


def commands(group=cli.main, words=()):
    """Each command that does something itself, after the words that call it."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, (*words, name))
        elif not command.hidden:
            yield (*words, name), command


def flags(command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    return [each for each in options if not each.hidden and each.opts[0] not in EVERYWHERE]


def _plain(text):
    """Help as Markdown, in which `$`, `|` and `*` would otherwise mean something."""
    parts = " ".join(text.split()).replace("|", "\\|").split("`")
    parts[::2] = [part.replace("$", "\\$").replace("*", "\\*") for part in parts[::2]]
    return "`".join(parts)


def _section(words, command, left_out):
    context = click.Context(command)
    usage = " ".join(["batchyard", *words, *command.collect_usage_pieces(context)[1:]]).strip()
    yield f"### {' '.join(words)}\n\n`{usage}`\n"
    for paragraph in inspect.cleandoc(command.help).split("\n\n"):
        if not paragraph.startswith("\b"):
            yield _plain(paragraph) + "\n"
    if left_out:
        yield "It also takes the flags of `run` from `--on` down, and every"
        yield "[job option](options.md#options). The option `files` is `--project-files` here.\n"
    if shown := [flag for flag in flags(command) if flag.name not in left_out]:
        yield "| Flag | Meaning |\n|---|---|"
        for flag in shown:
            spelling = flag.get_help_record(context)[0].replace("|", "\\|")
            yield f"| `{spelling}` | {_plain(flag.help)} |"
        yield ""


def generated():
    found = dict(commands())
    of_run = [flag.name for flag in flags(found["run",])]
    is_option = {
        f.name for f in flags(found["map",]) if f.help in {o.help for o in OPTIONS.values()}
    }
    shared = {*of_run[of_run.index("on") :], *is_option}
    lines = []
    for words, command in found.items():
        if words[0] not in OWN_PAGES:
            lines += _section(words, command, shared if words == ("map",) else ())
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(START)
    return before + START + "\n" + "\n".join(lines) + "\n" + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(generated(), encoding="utf-8")
