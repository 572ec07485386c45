import pytest


@pytest.fixture
def laptop(project, ssh_cluster):
    """A project whose default target is `cluster`. `configure` changes that target's settings."""

    def configure(**settings):
        target = ssh_cluster.target(project.variables, gather="0s", poll_interval="1s", **settings)
        project.write("batchyard.toml", f'default = "cluster"\n[targets.cluster]\n{target}\n')

    configure()
    project.configure, project.cluster, project.relay = configure, ssh_cluster, ssh_cluster.relay
    return project
