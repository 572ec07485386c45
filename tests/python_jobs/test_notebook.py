"""A run in a real Jupyter kernel."""

import os
import re

import pytest

from support import Project

pytestmark = pytest.mark.slow

CELL = f"""
from batchyard import Batch
batch = Batch("<i>book")
batch.shell('''{Project.WAIT}''', name="<b>wait/1")
batch.shell("exit 3", name="fail")
batch.run(parallel=2, check=False)
"""


def test_a_run_shows_one_table_that_is_redrawn_and_then_its_jobs(project, monkeypatch):
    from jupyter_client.manager import KernelManager

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(project / "jupyter"))
    manager, outputs = KernelManager(), []
    manager.start_kernel(env=dict(os.environ))

    def hear(message):
        content = message["content"]
        if "data" in content or "text" in content:
            outputs.append((message["msg_type"], content))
        if "1 running" in content.get("data", {}).get("text/html", ""):
            project.open_gate()

    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        client.execute_interactive(CELL, output_hook=hear, timeout=120)
        shown = outputs.copy()
        client.execute_interactive("batch.run(quiet=True);", output_hook=hear, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert outputs == shown
    tables = [(kind, content) for kind, content in shown if "display" in kind]
    assert [kind for kind, _ in tables] == ["display_data"] + ["update_display_data"] * len(
        tables[1:]
    )
    assert len({content["transient"]["display_id"] for _, content in tables}) == 1
    last = tables[-1][1]["data"]
    assert last["text/plain"].startswith("<i>book: 1 succeeded, 1 failed in ")
    assert "&lt;i&gt;book" in last["text/html"] and "&lt;b&gt;wait" in last["text/html"]
    [result] = [content["data"]["text/html"] for kind, content in shown if kind == "execute_result"]
    cells = [re.sub("<.*?>|● ", "", cell) for cell in re.findall("<td.*?</td>", result)]
    assert cells[:6] == ["fail", "failed", "1", "exit code 3", "&lt;b&gt;wait/1", "succeeded"]
    assert 'job "fail" failed' in "".join(content.get("text", "") for _, content in shown)
