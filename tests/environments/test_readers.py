"""Environment files, requirements files and the lock file, as people write and damage them."""

import pytest

from batchyard import InvalidInput
from batchyard.environments.lock_file import LockFile
from batchyard.environments.recipes import read_recipe
from batchyard.environments.requirements_file import read_requirements
from batchyard.runtime.setup.uv import pip_settings

PIXI = """
[workspace]
channels = ["conda-forge", { channel = "lab", priority = 1 }]
[dependencies]
bwa = "0.7.*"
[target.osx-arm64.dependencies]
bwa = { version = "0.6.*", channel = "lab" }
[feature.plot.pypi-dependencies]
seaborn = { version = ">=0.13", extras = ["stats"] }
[environments]
plot = { features = ["plot"], solve-group = "all" }
"""


def test_an_exported_environment_is_read_with_its_paths_beside_it(project):
    project.write(
        "envs/more.txt", "pysam==0.22 \\\n  --hash=sha256:00  # reads\n-c pins.txt\n-e .."
    )
    project.write("envs/pins.txt", "numpy<2")
    project.write(
        "envs/a.yml",
        """
        name: a
        channels: [../lab, nodefaults]
        dependencies:
          - python=3.10
          - sel(osx): clang
          - pip:
              - -r more.txt
        prefix: /home/me/envs/a
        """,
    )
    recipe = read_recipe(("./envs/a.yml",), str(project.folder))
    assert (recipe.name, recipe.only_its_channels) == ("envs/a.yml", True)
    assert recipe.specs_for("linux-64") == ["python=3.10"]
    assert recipe.specs_for("osx-arm64") == ["python=3.10", "clang"]
    assert recipe.pip.within("/p") == ["pysam==0.22 --hash=sha256:00", "file:///p"]
    assert recipe.pip.constraints == ["numpy<2"]


def test_a_pixi_environment_has_its_features_and_its_platforms_own_versions(project):
    project.write("pixi.toml", PIXI)
    recipe = read_recipe(("pixi.toml#plot",), str(project.folder))
    assert recipe.channels == ["lab", "conda-forge"]
    assert recipe.specs_for("linux-64") == ["bwa 0.7.*"]
    assert recipe.specs_for("osx-arm64") == ["lab::bwa 0.6.*"]
    assert recipe.pip_for("linux-64").lines == ["seaborn[stats]>=0.13"]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.yml", "dependencies: bwa", "a.yml, line 1: dependencies must be a list"),
        ("a.yml", "chanels: [a]\ndependencies: [bwa]", 'did you mean "channels"'),
        ("a.yml", "dependencies:\n- bwa: 1", 'line 2: "bwa" is no spec'),
        ("a.yml", "dependencies:\n- pip:\n  - numpy=2", 'line 3: "numpy=2" is no requirement'),
        ("a.yml", "jobs: {}", "no conda environment"),
        ("pixi.toml#plots", PIXI, 'did you mean "plot"'),
        ("pixi.toml", "[workspace", "pixi.toml: Expected"),
        ("r.txt", "numpy\n-r r.txt", "includes itself"),
        ("batchyard.lock", '{\n<<<<<<< HEAD\n"version": 1}', "line 2: a merge conflict"),
        ("batchyard.lock", '{"version": 2, "new": 1}', "a newer batchyard"),
        (
            "batchyard.lock",
            '{"version": 1, "conda": {"a": {"asked": "", "platforms": {"linux-64":'
            ' {"packages": {"../../a-1-0.conda": "md5:0"}}}}}}',
            "is damaged",
        ),
    ],
)
def test_a_fault_is_named_with_its_place(project, name, text, words):
    project.write(name.partition("#")[0], text)
    root = str(project.folder)
    with pytest.raises(InvalidInput, match=words):
        if name == "batchyard.lock":
            LockFile(root)
        else:
            (read_requirements if name == "r.txt" else read_recipe)((name,), root)


def test_uv_is_given_pips_index_or_else_passed_over(project):
    conf = project.write("pip.conf", "[global]\nindex-url = https://mirror.example/simple")
    assert (
        "--index-url=https://mirror.example/simple"
        in pip_settings({"PIP_CONFIG_FILE": str(conf)})[0]
    )
    assert pip_settings({"PIP_CONFIG_FILE": "/dev/null", "PIP_NO_INDEX": "1"})[1]
    assert not pip_settings({"PIP_CONFIG_FILE": "/dev/null", "PIP_PRE": "1"})[1]
