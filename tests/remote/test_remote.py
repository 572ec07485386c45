"""The layer that all providers share, on a clock of the test's own."""

import json
import threading
import time

import pytest

from batchyard.backends.base import Context, Submission
from batchyard.backends.remote.backend import RemoteBackend
from batchyard.backends.remote.calls import Caller
from batchyard.backends.remote.provider import Limits, Provider, ProviderStatus, RemoteSettings
from batchyard.core.errors import BatchyardError, InvalidInput
from batchyard.core.options import Options
from batchyard.journal.layout import Layout
from batchyard.runtime.base import shared_folder
from batchyard.runtime.base.errors import CheckIfArrived, RetryLater, SubmitFewer
from batchyard.runtime.base.loop import Loop
from batchyard.runtime.base.workdir import FolderWorkdir
from batchyard.runtime.protocol import arrays
from support import wait_for


class Scripted(Provider):
    """Holds what it is sent, and says of it what the test has put in `states`."""

    title = "Scripted"
    limits = Limits(array_size=10_000, lag=10)

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.world = context.loop

    @property
    def workdir(self):
        return FolderWorkdir(self.context.layout.workdir)

    def shape(self, submission):
        return submission.attempt["cpu"]

    def requests(self, array):
        return []

    def submit(self, array):
        world = self.world
        world.called("submit")
        if len(world.states) + len(array.submissions) > world.limit:
            raise SubmitFewer("too many")
        world.arrays.append(array)
        for index, submission in enumerate(array.submissions):
            world.places[submission.attempt["key"]] = (array, index)
            world.states[array.name, index] = ProviderStatus("queued")
        return array.name

    def find(self, names):
        self.world.called("find")
        return {array.name: array.name for array in self.world.arrays if array.name in names}

    def poll(self, arrays):
        self.world.called("poll")
        seen = {}
        for (name, index), provider_status in self.world.states.items():
            seen.setdefault(name, {})[index] = provider_status
        return seen

    def cancel(self, arrays):
        self.world.called("cancel")
        self.world.cancelled += arrays


class ScriptedBackend(RemoteBackend):
    Settings = RemoteSettings
    Provider = Scripted


class World:
    """The provider's state, the clock, and a loop that does slow work at its next turn."""

    def __init__(self, folder):
        self.now, self.limit = 1000.0, 10**9
        self.arrays, self.cancelled, self.told, self._work = [], [], [], []
        self.states, self.places, self.outcomes, self.errors, self.calls = {}, {}, {}, {}, {}
        self._context = Context(Layout(str(folder), "b"), self, tell=self.told.append)
        self._keys = 0

    def new_driver(self):
        self._work.clear()
        self.backend = ScriptedBackend(RemoteSettings(), self._context)

    def called(self, verb):
        self.calls.setdefault(verb, []).append(self.now)
        if error := self.errors.get(verb):
            raise error

    def offload(self, work, done, urgent):
        self._work.append((work, done))

    def post(self, callback):
        callback()

    def run(self, seconds, step=0.25):
        for _ in range(round(seconds / step)):
            self.now += step
            due, self._work = self._work, []
            for work, done in due:
                try:
                    value = work()
                except OSError as error:
                    value = error
                done(value)
            self.outcomes |= {r["key"]: r for r in self.backend.poll() if "status" in r}

    def submit(self, count, cpu=1000):
        keys = [f"run-{self._keys + n}" for n in range(count)]
        self._keys += count
        attempts = [{"key": key, "cpu": cpu} for key in keys]
        self.backend.submit([Submission(attempt, None, Options()) for attempt in attempts])
        return keys

    def say(self, key, provider_status):
        array, index = self.places[key]
        self.states[array.name, index] = provider_status
        if provider_status is None:
            del self.states[array.name, index]

    def start(self, key):
        array, index = self.places[key]
        assert shared_folder.claim(f"{array.location}/{arrays.claim_name(index)}")
        self.say(key, ProviderStatus("running"))

    def record(self, key, status="ok", **more):
        array, index = self.places[key]
        outcome = {"format": 1, "key": key, "status": status} | more
        FolderWorkdir(array.location).write(
            arrays.outcome_name(index), json.dumps(outcome).encode()
        )

    def status(self, key):
        return self.outcomes.get(key, {}).get("status")

    def sizes(self):
        return [len(array.submissions) for array in self.arrays]


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: world.now)
        world.new_driver()
        yield world


@pytest.fixture
def running(world):
    [key] = world.submit(1)
    world.run(1)
    world.start(key)
    world.run(1)
    return key


def test_like_attempts_go_out_together(world):
    world.submit(10_001), world.submit(2, cpu=2000)
    world.run(3)
    assert sorted(world.sizes()) == [1, 2, 10_000]


def test_attempts_that_come_one_by_one_are_gathered(world, running):
    for _ in range(8):
        world.submit(1)
        world.run(0.1, step=0.1)
    world.run(2)
    assert world.sizes() == [1, 8]


def test_there_is_no_hurry_while_like_attempts_still_queue(world):
    world.submit(100)
    for _ in range(20):
        world.run(1)
        world.submit(1)
    world.run(15)
    assert world.sizes() == [100, 20]


def test_status_calls_cover_all_and_grow_apart(world):
    world.submit(50), world.submit(1, cpu=2000)
    world.run(600, step=1)
    times = world.calls["poll"]
    assert times[1] - times[0] <= 2
    assert 30 <= times[-1] - times[-2] <= 31
    assert len(times) < 40


def test_an_outcome_decides_whatever_the_provider_says(world, running):
    world.record(running)
    world.say(running, ProviderStatus("ended", "its node failed", "lost"))
    world.run(2)
    assert world.status(running) == "ok"


def test_a_late_outcome_and_a_late_output_are_waited_for(world, running, tmp_path):
    world.say(running, ProviderStatus("ended"))
    world.run(50)
    world.record(running, outputs=[[f"{tmp_path}/late", "digest"]])
    world.run(50)
    assert not world.outcomes
    (tmp_path / "late").touch()
    world.run(6)
    assert world.status(running) == "ok"


@pytest.mark.parametrize("provider_status", [None, ProviderStatus("ended", "it has ended")])
def test_silence_is_never_success(world, running, provider_status):
    world.say(running, provider_status)
    world.run(90)
    assert world.status(running) == "lost"


def test_neither_an_outage_nor_an_unknown_state_fails_an_attempt(world, running):
    world.errors["poll"] = RetryLater("down")
    world.run(600, step=1)
    assert len(world.calls["poll"]) < 40
    del world.errors["poll"]
    world.say(running, ProviderStatus("unclear"))
    world.run(600, step=1)
    assert (world.outcomes, len(world.told)) == ({}, 1)


def test_an_error_that_will_not_pass_stops_the_driver(world, running):
    world.errors["poll"] = BatchyardError("the credentials have expired")
    with pytest.raises(BatchyardError, match="expired"):
        world.run(5)
    assert not world.cancelled


def test_a_limit_is_learnt_in_a_few_calls_and_all_get_their_turn(world):
    world.limit = 50
    keys = world.submit(300)
    for _ in range(15):
        world.run(3)
        for key in [key for key in world.places if key not in world.outcomes]:
            world.record(key)
            world.say(key, None)
        world.run(2)
    assert [world.status(key) for key in keys] == ["ok"] * 300
    assert len(world.calls["submit"]) < 20


def test_a_submission_with_no_answer_is_given_up_only_when_the_provider_denies_it(world):
    world.errors = {"submit": CheckIfArrived("timed out"), "find": RetryLater("down")}
    [key] = world.submit(1)
    world.run(100)
    assert not world.outcomes
    del world.errors["find"]
    world.run(40)
    assert (world.status(key), len(world.calls["submit"])) == ("unstarted", 1)


def test_cancelling_is_one_call_that_is_repeated_until_it_is_confirmed(world):
    keys = world.submit(3)
    world.run(1)
    world.backend.cancel(keys[:2])
    world.run(5)
    assert [(sent.indexes, sent.is_all) for sent in world.cancelled] == [([0, 1], False)]
    world.run(15)
    assert (len(world.cancelled), world.outcomes) == (2, {})
    for key in keys[:2]:
        world.say(key, ProviderStatus("ended", "cancelled", "killed"))
    world.run(5)
    assert list(map(world.status, keys)) == ["cancelled", "cancelled", None]


def test_a_new_driver_cancels_only_what_it_was_asked_to_find(world):
    keys = world.submit(2)
    world.run(1)
    world.new_driver()
    world.backend.find([keys[1], "run-99"])
    world.backend.cancel([keys[1]])
    world.run(3)
    assert [(sent.indexes, sent.is_all) for sent in world.cancelled] == [([1], False)]
    assert world.status("run-99") == "unstarted"


def test_what_was_cancelled_before_this_run_is_run_again(world, running):
    world.new_driver()
    world.say(running, ProviderStatus("ended", "cancelled", "killed"))
    world.backend.find([running])
    world.run(3)
    assert world.status(running) == "cancelled"


def test_the_wait_for_a_hopeless_reason_has_an_end(world):
    [key] = world.submit(1)
    world.run(1)
    world.say(key, ProviderStatus("queued", "no machine is that large", patience=60))
    world.run(55)
    assert (world.cancelled, world.told[0].endswith("that large")) == ([], True)
    world.run(25)
    world.say(key, ProviderStatus("ended", "cancelled", "killed"))
    world.run(10)
    assert world.outcomes[key]["message"] == "it can never start: no machine is that large"


def test_a_call_does_not_wait_behind_other_slow_work():
    loop, released, answers = Loop(threads=1), threading.Event(), []
    others = set(threading.enumerate())
    for _ in range(2):
        loop.offload(released.wait, lambda _: None)
    Caller(loop, 1, print).call(lambda: "answer", lambda value, began: answers.append(value))
    wait_for(lambda: loop.turn(0.01) or answers, seconds=10)
    released.set()
    wait_for(lambda: loop.turn(0.01) or (not loop.busy and others >= set(threading.enumerate())))
    loop.close()


def test_an_outcome_of_a_newer_format_is_refused(world, running):
    world.record(running, format=2)
    with pytest.raises(InvalidInput, match="newer batchyard"):
        world.run(2)
