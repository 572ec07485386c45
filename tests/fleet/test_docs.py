"""The examples in docs/targets/fleet.md work."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs/targets/fleet.md").read_text()


def test_the_python_example_launches_from_the_example_config(ec2, tmp_path, monkeypatch):
    _policy, text = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
    for placeholder, subnet in zip(["subnet-0aaa", "subnet-0bbb"], ec2.subnets, strict=True):
        text = text.replace(placeholder, subnet)
    ec2.add_templates("lab", json.loads(text))
    (tmp_path / "fleet-config.json").write_text(text)
    monkeypatch.chdir(tmp_path)

    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, names)

    assert {instance.id for instance in names["launch"].instances} == ec2.running()
    hooked = names["Fleet"]("lab", "fleet-config.json", hook=names["hook"])
    assert hooked.launch("cpu", "steady", 1).shortfall is None
    assert len(ec2.running()) == 3
