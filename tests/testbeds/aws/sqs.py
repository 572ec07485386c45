"""SQS on loopback: moto's, with the liberties that the real service takes and moto does not.

def test_x(sqs):                    # with `aws`, its containers reach it too
    sqs.denied = {"sqs:CreateQueue"}
    sqs.empty_replies = 2           # before each reply that has messages
    sqs.fail_entries("SendMessageBatch", every=3, times=2)
"""

import json
import threading
import time
from collections import Counter
from functools import cache

from testbeds.buckets import Answer, Relay


@cache
def _moto():
    from moto.moto_server.werkzeug_app import create_backend_app

    return create_backend_app("sqs")


def _json(body):
    return Answer(200, {"content-type": "application/x-amz-json-1.0"}, json.dumps(body).encode())


def refusal(code, status=400, message="", old_code=""):
    headers = {"x-amzn-query-error": f"{old_code or code};Sender"}
    body = {"__type": f"com.amazonaws.sqs#{code}", "message": message}
    return Answer(status, headers, json.dumps(body).encode())


NO_QUEUE = refusal(
    "QueueDoesNotExist",
    message="The specified queue does not exist.",
    old_code="AWS.SimpleQueueService.NonExistentQueue",
)


class FakeSqs:
    def __init__(self):
        self.relay = Relay(self._serve)
        self.calls = []
        """Each request's operation and parameters."""
        self.denied = set()
        self.empty_replies = 0
        self.duplicates = False
        """Whether each message is stored twice."""
        self._mishaps, self._empty = [], Counter()
        self._changed = threading.Condition()
        self._is_closed = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        from moto.sqs.models import sqs_backends

        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            sqs_backends.reset()
        self.relay.__exit__()

    def queues(self):
        """How many messages each has, seen or hidden."""
        from moto.sqs.models import sqs_backends

        with self._changed:
            regions = [region for account in sqs_backends.values() for region in account.values()]
            return {name: len(q._messages) for r in regions for name, q in r.queues.items()}

    def sent(self, operation):
        return [body for name, body in self.calls if name == operation]

    def on(self, operation, act, times=1):
        """Have `act(serve, body)` answer: with what `serve(body)` gives, or with None to hang up."""
        self._mishaps += [(operation, act)] * times

    def fail(self, operation, answer, times=1):
        self.on(operation, lambda serve, body: answer, times)

    def fail_entries(self, operation, every, times=1):
        """With the status 200 all the same."""

        def act(serve, body):
            lost = body["Entries"][::every]
            kept = [entry for entry in body["Entries"] if entry not in lost]
            answer = json.loads(serve(body | {"Entries": kept}).body) if kept else {}
            failed = [{"Id": e["Id"], "Code": "InternalError", "SenderFault": False} for e in lost]
            return _json(answer | {"Failed": failed})

        self.on(operation, act, times)

    def _serve(self, request):
        operation = request.headers["x-amz-target"].partition(".")[2]
        body, action = json.loads(request.body), f"sqs:{operation.removesuffix('Batch')}"

        def ask(body):
            headers = {k: v for k, v in request.headers.items() if k != "content-length"}
            answer = _moto().test_client().post("/", data=json.dumps(body), headers=headers)
            kept = {k.lower(): v for k, v in answer.headers if k.lower() != "content-length"}
            return Answer(answer.status_code, kept, answer.data)

        def serve(body):
            if operation == "ReceiveMessage":
                return self._receive(ask, body)
            if operation == "SendMessageBatch" and self.duplicates:
                ask(body)
            self._changed.notify_all()
            return ask(body)

        # moto has no lock of its own.
        with self._changed:
            self.calls.append((operation, body))
            if action in self.denied:
                return refusal("AccessDenied", 403, f"User is not authorized to perform: {action}")
            if mishap := next((each for each in self._mishaps if each[0] == operation), None):
                self._mishaps.remove(mishap)
            return mishap[1](serve, body) if mishap else serve(body)

    def _receive(self, ask, body):
        url, wait = body["QueueUrl"], body.get("WaitTimeSeconds", 0)
        if not 0 <= wait <= 20:
            return refusal("InvalidParameterValue", message="WaitTimeSeconds is out of range")
        if url.rpartition("/")[2] in self.queues() and self._empty[url] < self.empty_replies:
            self._empty[url] += 1
            return _json({})
        deadline = time.monotonic() + wait
        while not self._is_closed:
            answer = ask(body | {"WaitTimeSeconds": 0})
            if answer.status != 200 or json.loads(answer.body).get("Messages"):
                self._empty[url] = 0
                return answer
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._changed.wait(min(left, 0.5))
        return _json({})
