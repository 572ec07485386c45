"""Every back end runs the same suite. It joins by a line in `BACKENDS` and a fixture of that name.

The fixture gives the text of its target in `batchyard.toml`, and starts what the target needs.
"""

import pytest

BACKENDS = [
    pytest.param("local_target", id="local"),
]


@pytest.fixture
def local_target():
    return ""


@pytest.fixture(params=BACKENDS)
def site(request, project):
    """A project whose default target is the back end under test."""
    if settings := request.getfixturevalue(request.param):
        project.write("batchyard.toml", f'default = "tested"\n[targets.tested]\n{settings}\n')
    return project
