"""The manual's links lead somewhere, and its reference agrees with the code."""

import re

import msgspec
import pytest

import batchyard
from batchyard import backends
from batchyard.core.options import OPTIONS
from batchyard.core.states import State
from examples import command_reference
from support import REPOSITORY

DOCS = REPOSITORY / "docs"
SHARED = ["guides/containers.md", "guides/environments.md", "targets/workers.md"]
"""The pages that describe settings which several back ends have."""
CLOUD = "targets/cloud.md"


def prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text(encoding="utf-8"))


def rows(page, heading):
    """By each name in a first cell, the row's cells, for the tables whose first column is that."""
    found = {}
    for table in re.findall(rf"(?m)^\| {heading} \|.*\n((?:\|.*\n)+)", prose(DOCS / page)):
        for line in table.splitlines():
            cells = [cell.strip() for cell in line.split("|")[1:]]
            found |= dict.fromkeys(re.findall(r"`([\w.-]+)", cells[0]), cells)
    return found


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_links_lead_to_a_page_and_a_heading():
    broken = []
    for page in [*REPOSITORY.glob("*.md"), *DOCS.rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_pages_that_messages_and_docstrings_name_exist():
    sources = "".join(path.read_text("utf-8") for path in (REPOSITORY / "src").rglob("*.py"))
    named = set(re.findall(r"docs/([\w/-]+\.md)", sources))
    assert named and {page for page in named if not (DOCS / page).exists()} == set()


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([^)#]+)", prose(DOCS / "README.md")))
    assert {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")} - listed == {"README.md"}


def test_the_options_are_those_of_the_code_and_so_is_whether_they_rerun_a_job():
    said = {name: cells[2] for name, cells in rows("reference/options.md", "Option").items()}
    # The software that these ask for is a part of the fingerprint in its own right.
    counted = {"conda", "requirements", "files", "track"}
    assert said == {
        name: "yes" if option.fingerprinted or name in counted else "no"
        for name, option in OPTIONS.items()
    }


def test_the_states_and_the_public_names_are_all_described():
    assert set(rows("concepts.md", "State")) == {state.value for state in State}
    words = set(re.findall(r"`(?:raise )?(\w+)", prose(DOCS / "reference/api.md")))
    assert set(batchyard.__all__) - words == set()


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends._BUILT_IN)
def test_a_back_ends_settings_are_those_on_its_pages(backend):
    kind = backends.backend_class(backend)
    refused = getattr(getattr(kind, "Provider", None), "foreign_settings", ())
    real = {field.name for field in msgspec.structs.fields(kind.Settings)} - set(refused)
    pages = [*DOCS.glob("targets/*.md"), DOCS / "reference/settings.md"]
    pages = [page for page in pages if f'backend = "{backend}"' in page.read_text("utf-8")]
    own = {name for page in pages for name in rows(page, "Setting")}
    shared = {name for page in [*SHARED, CLOUD] for name in rows(page, "Setting")}
    assert (own - real, real - own - shared) == (set(), set())
    fixed = getattr(kind.Settings, "OF_THE_TARGET", ())
    for page in pages:
        for name, cells in rows(page, r"Setting \| Default \| Per job").items():
            assert cells[2] == ("no" if name in fixed else "yes"), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "backend"), [*((page, "slurm") for page in SHARED), (CLOUD, "aws-batch")]
)
def test_the_settings_that_back_ends_share_exist(page, backend):
    described = set(rows(page, "Setting"))
    assert described and described <= set(
        backends.backend_class(backend).Settings.__struct_fields__
    )


@pytest.mark.slow
def test_the_command_reference_is_what_help_says():
    assert command_reference.PAGE.read_text(encoding="utf-8") == command_reference.generated(), (
        "run `python tests/examples/command_reference.py`"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "page"), command_reference.OWN_PAGES.items())
def test_a_command_with_a_page_of_its_own_has_its_flags_there(name, page):
    commands = [command for words, command in command_reference.commands() if words[0] == name]
    real = {max(flag.opts, key=len) for each in commands for flag in command_reference.flags(each)}
    text = (DOCS / page).read_text(encoding="utf-8")
    assert real - set(re.findall(r"--[\w-]+", text)) == set()
    assert {flag for flag in rows(page, r"Flag[^|]*") if flag not in real} == set()
