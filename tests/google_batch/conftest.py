import pytest


@pytest.fixture
def aim(gcp, project):
    """Writes the project's default target, with more settings and more lines of TOML."""

    def write(more="", **settings):
        target = gcp.target(**settings)
        project.write("batchyard.toml", f'default = "gcp"\n[targets.gcp]\n{target}\n{more}\n')

    write()
    return write
