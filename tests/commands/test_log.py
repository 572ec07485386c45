"""The ways to turn the log on, and what it costs when it is off."""

import logging

import pytest

from batchyard import Batch
from batchyard.core.graph import Graph
from batchyard.core.machine import Machine
from batchyard.core.nodes import JobNode
from batchyard.core.options import Options
from batchyard.core.pool import Demand
from batchyard.core.spec import JobSpec

RUN = "import sys, batchyard; b = batchyard.Batch('b'); b.shell('true', name='a'); b.run()"


def test_a_program_gets_the_log_through_logging(project, caplog):
    caplog.set_level(logging.DEBUG, "batchyard")
    batch = Batch("logged", secrets={"TOKEN": "file:token"}, allow_failure=True)
    project.write("token", "hunter2")
    batch.shell('echo "$TOKEN" >&2; exit 3', name="a")
    batch.run()
    assert "submitted -> failed, as attempt" in caplog.text and "'exit_code': 3" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.slow
def test_the_variable_turns_it_on_and_without_it_logging_is_not_imported(project):
    log = project.python("-c", RUN, env={"BATCHYARD_VERBOSE": "1"}).stderr
    assert 'batchyard.machine: job "a": ready -> submitted' in log
    quiet = project.python("-c", RUN + "; print('logging' in sys.modules)")
    assert quiet.stdout == "False\n" and "batchyard.machine" not in quiet.stderr


def test_an_event_that_fits_no_phase_is_reported():
    graph, events = Graph(str), []
    graph.extend([JobSpec("a", "a", Options())])
    machine = Machine(graph, "t", on_unexpected=events.append)
    machine.add({0: JobNode("local", Demand(1000, 0, 0, ()), 0.0)})
    machine.ended(0, "t-9", "ok")
    machine.published(0, "t-9")
    assert [event.partition(",")[0] for event in events] == [
        "attempt t-9 ended",
        "attempt t-9 was published",
    ]
