"""A Pub/Sub on loopback: gRPC on the real proto types for the real SDK, and REST on the same state.

Both are on one port, as in Google's emulator, and the fixture `pubsub` points everything at it.
It keeps the service's rules for names, sizes, deadlines, ordering keys and exactly-once delivery.
`skip` moves its clock on, `fail` injects errors, and `empty_pulls` withholds messages that wait.
"""

import contextlib
import itertools
import json
import re
import socket
import threading
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from google.protobuf import json_format
from google.protobuf.empty_pb2 import Empty
from google.pubsub_v1 import types

Code = grpc.StatusCode
DAY = 86400
_REQUESTS = {
    "Publisher": {
        "CreateTopic": types.Topic,
        "GetTopic": types.GetTopicRequest,
        "DeleteTopic": types.DeleteTopicRequest,
        "Publish": types.PublishRequest,
    },
    "Subscriber": {
        "CreateSubscription": types.Subscription,
        "GetSubscription": types.GetSubscriptionRequest,
        "DeleteSubscription": types.DeleteSubscriptionRequest,
        "Pull": types.PullRequest,
        "Acknowledge": types.AcknowledgeRequest,
        "ModifyAckDeadline": types.ModifyAckDeadlineRequest,
    },
}
_TYPES = {name: kind.pb() for methods in _REQUESTS.values() for name, kind in methods.items()}
_OVER_REST = {
    "publish": ("Publish", "topic"),
    "pull": ("Pull", "subscription"),
    "acknowledge": ("Acknowledge", "subscription"),
    "modifyAckDeadline": ("ModifyAckDeadline", "subscription"),
}
_HTTP = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}


class Refusal(Exception):
    def __init__(self, code, words):
        self.code, self.words = code, words


def _require(condition, words):
    if not condition:
        raise Refusal(Code.INVALID_ARGUMENT, words)


def _check_name(name, kind):
    pattern = rf"projects/[^/]+/{kind}/(?!goog)[A-Za-z][\w.~+%-]{{2,254}}"
    _require(re.fullmatch(pattern, name, re.ASCII), f"Invalid [{kind}] name: (name={name})")


def _check_labels(labels):
    for key, value in labels.items():
        is_valid = re.fullmatch(r"[a-z][a-z0-9_-]{0,62}=[a-z0-9_-]{0,63}", f"{key}={value}")
        _require(is_valid, f"Invalid label: {key}={value}")


@dataclass
class _Held:
    """A message in one subscription."""

    message: object
    published: float
    ack_id: str = ""
    deadline: float = 0.0


@dataclass
class _Subscription:
    settings: object
    used: float
    held: dict = field(default_factory=dict)
    """By message id, oldest first."""
    acknowledged: set = field(default_factory=set)


class PubSub:
    def __init__(self):
        self.topics, self.subscriptions = {}, {}
        self.calls = Counter()
        self.published = []
        """Every message that was accepted, with its topic."""
        self.empty_pulls = 0
        """This many of the next pulls find nothing, whatever waits."""
        self.most_pulled = 1000
        self.pull_wait = 0.5
        """How long a pull waits for a message."""
        self.token = None
        """If set, what a REST call must bear."""
        self._changed = threading.Condition()
        self._numbers = itertools.count(1)
        self._skipped = 0.0
        self._failures = defaultdict(deque)

    def __enter__(self):
        options = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
        self._grpc = grpc.server(ThreadPoolExecutor(16), options=options)
        for service, methods in _REQUESTS.items():
            handlers = {
                name: grpc.unary_unary_rpc_method_handler(
                    partial(self._over_grpc, name),
                    _TYPES[name].FromString,
                    lambda answer: answer.SerializeToString(),
                )
                for name in methods
            }
            generic = grpc.method_handlers_generic_handler(f"google.pubsub.v1.{service}", handlers)
            self._grpc.add_generic_rpc_handlers([generic])
        self.grpc_port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Rest, self))
        self._http.handle_error = lambda *_: None  # Clients are killed in mid-call.
        self.address = f"127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0).wait()
        self._http.shutdown()
        self._http.server_close()

    def skip(self, seconds):
        with self._changed:
            self._skipped += seconds
            self._changed.notify_all()

    def fail(self, method, code="UNAVAILABLE", times=1, late=False):
        """Refuse the next calls. With `late` they take effect, and only the answer is lost."""
        self._failures[method] += [(Code[code], late)] * times

    def mend(self):
        self._failures.clear()

    def backlog(self, subscription):
        """The data of the messages that are not acknowledged."""
        with self._changed:
            return [held.message.data for held in self.subscriptions[subscription].held.values()]

    def call(self, method, request):
        with self._changed:
            self.calls[method] += 1
            failures = self._failures[method]
            code, late = failures.popleft() if failures else (None, True)
            if late:
                answer = getattr(self, re.sub("([A-Z])", r"_\1", method).lower())(request)
            if code:
                raise Refusal(code, f"{method} was made to fail")
            if method != "Pull":
                self._changed.notify_all()
            return answer

    def _over_grpc(self, method, request, context):
        try:
            return self.call(method, request)
        except Refusal as refusal:
            context.abort(refusal.code, refusal.words)

    def _now(self):
        return time.monotonic() + self._skipped

    def _found(self, name, kind):
        _check_name(name, kind)
        if name not in getattr(self, kind):
            raise Refusal(Code.NOT_FOUND, f"Resource not found (resource={name.split('/')[-1]}).")
        return getattr(self, kind)[name]

    def _check_new(self, request, kind):
        _check_name(request.name, kind)
        _check_labels(request.labels)
        if request.name in getattr(self, kind):
            raise Refusal(Code.ALREADY_EXISTS, "Resource already exists in the project.")

    def _subscription(self, name):
        found, now = self._found(name, "subscriptions"), self._now()
        if 0 < found.settings.expiration_policy.ttl.seconds < now - found.used:
            del self.subscriptions[name]
            return self._found(name, "subscriptions")
        found.used, oldest = now, now - found.settings.message_retention_duration.seconds
        for held in list(itertools.takewhile(lambda h: h.published < oldest, found.held.values())):
            del found.held[held.message.message_id]
        return found

    def _create_topic(self, topic):
        self._check_new(topic, "topics")
        self.topics[topic.name] = topic
        return topic

    def _get_topic(self, request):
        return self._found(request.topic, "topics")

    def _delete_topic(self, request):
        self._found(request.topic, "topics")
        del self.topics[request.topic]
        for subscription in self.subscriptions.values():
            if subscription.settings.topic == request.topic:
                subscription.settings.topic = "_deleted-topic_"
        return Empty()

    def _create_subscription(self, settings):
        self._check_new(settings, "subscriptions")
        self._found(settings.topic, "topics")
        default = 60 if settings.enable_exactly_once_delivery else 10
        settings.ack_deadline_seconds = settings.ack_deadline_seconds or default
        _require(10 <= settings.ack_deadline_seconds <= 600, "Invalid ack deadline given.")
        kept = settings.message_retention_duration
        kept.seconds = kept.seconds or 7 * DAY
        _require(600 <= kept.seconds <= 31 * DAY, "Invalid message retention duration.")
        if not settings.HasField("expiration_policy"):
            settings.expiration_policy.ttl.seconds = 31 * DAY
        idle = settings.expiration_policy.ttl.seconds
        _require(not idle or idle >= max(DAY, kept.seconds), "The expiration is too short.")
        self.subscriptions[settings.name] = _Subscription(settings, self._now())
        return settings

    def _get_subscription(self, request):
        return self._subscription(request.subscription).settings

    def _delete_subscription(self, request):
        self._subscription(request.subscription)
        del self.subscriptions[request.subscription]
        return Empty()

    def _publish(self, request):
        self._found(request.topic, "topics")
        messages = request.messages
        _require(0 < len(messages) <= 1000, "A request must have 1 to 1000 messages.")
        _require(request.ByteSize() <= 10_000_000, "Request payload size exceeds the limit.")
        _require(len({m.ordering_key for m in messages}) == 1, "The ordering keys differ.")
        for message in messages:
            _require(message.data or message.attributes, "A message is empty.")
            _require(len(message.attributes) <= 100, "A message has too many attributes.")
        for message in messages:
            message.message_id = str(next(self._numbers))
            message.publish_time.GetCurrentTime()
            self.published.append((request.topic, message))
            for subscription in self.subscriptions.values():
                if subscription.settings.topic == request.topic:
                    subscription.held[message.message_id] = _Held(message, self._now())
        return types.PublishResponse.pb()(message_ids=[m.message_id for m in messages])

    def _pull(self, request):
        _require(request.max_messages > 0, "max_messages must be positive.")
        answer = types.PullResponse.pb()()
        until = time.monotonic() + (0 if request.return_immediately else self.pull_wait)
        subscription = self._subscription(request.subscription)
        if self.empty_pulls:
            self.empty_pulls -= 1
            return answer
        most = min(request.max_messages, self.most_pulled)
        while not (ready := list(itertools.islice(self._ready(subscription), most))):
            if time.monotonic() >= until:
                break
            self._changed.wait(until - time.monotonic())
            subscription = self._subscription(request.subscription)
        for held in ready:
            held.ack_id = f"{held.message.message_id}-{next(self._numbers)}-".ljust(176, "x")
            held.deadline = self._now() + subscription.settings.ack_deadline_seconds
            answer.received_messages.add(ack_id=held.ack_id, message=held.message)
        return answer

    def _ready(self, subscription):
        """Of one ordering key, only one batch is out at a time."""
        now, held = self._now(), subscription.held.values()
        busy = set()
        if subscription.settings.enable_message_ordering:
            busy = {each.message.ordering_key for each in held if each.deadline > now} - {""}
        return (e for e in held if e.deadline <= now and e.message.ordering_key not in busy)

    def _leased(self, request, act):
        """Acts on each message. Only an exactly-once subscription minds a stale ack id."""
        subscription = self._subscription(request.subscription)
        _require(request.ack_ids, "No ack ids specified.")
        _require(request.ByteSize() <= 512 << 10, "Request payload size exceeds the limit.")
        is_strict, stale = subscription.settings.enable_exactly_once_delivery, False
        for ack_id in request.ack_ids:
            _require(re.fullmatch(r"\d+-\d+-x+", ack_id), "You have passed an invalid ack ID.")
            held = subscription.held.get(ack_id.partition("-")[0])
            if held and held.ack_id == ack_id and held.deadline > self._now():
                act(subscription, held)
            elif ack_id not in subscription.acknowledged:
                stale = True
        _require(not (is_strict and stale), "Some acknowledgement ids in the request were invalid.")
        return Empty()

    def _acknowledge(self, request):
        def drop(subscription, held):
            subscription.acknowledged.add(held.ack_id)
            del subscription.held[held.message.message_id]

        return self._leased(request, drop)

    def _modify_ack_deadline(self, request):
        def move(subscription, held):
            held.deadline = self._now() + request.ack_deadline_seconds

        _require(0 <= request.ack_deadline_seconds <= 600, "Invalid ack deadline given.")
        return self._leased(request, move)


def _pour(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


class _Rest(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, service, *arguments):
        self.service = service
        super().__init__(*arguments)

    def log_message(self, *_):
        pass

    def handle(self):
        if self.request.recv(2, socket.MSG_PEEK | socket.MSG_WAITALL) != b"PR":
            return super().handle()
        # HTTP/2 begins with "PRI", and is passed on to the gRPC server.
        with socket.create_connection(("127.0.0.1", self.service.grpc_port)) as inner:
            inner.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            threading.Thread(target=_pour, args=(self.request, inner), daemon=True).start()
            return _pour(inner, self.request)

    def do_POST(self):
        try:
            status, answer = 200, json_format.MessageToDict(self._answer())
        except Refusal as refusal:
            status = _HTTP.get(refusal.code, 500)
            error = {"code": status, "message": refusal.words, "status": refusal.code.name}
            answer = {"error": error}
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.service.token and self.headers["Authorization"] != f"Bearer {self.service.token}":
            raise Refusal(Code.UNAUTHENTICATED, "Request had invalid authentication credentials.")
        name, _, verb = self.path.removeprefix("/v1/").rpartition(":")
        if verb not in _OVER_REST:
            raise Refusal(Code.NOT_FOUND, f"There is no method at {self.path}.")
        method, key = _OVER_REST[verb]
        try:
            request = json_format.Parse(body or b"{}", _TYPES[method]())
        except json_format.ParseError as error:
            raise Refusal(Code.INVALID_ARGUMENT, str(error)) from None
        setattr(request, key, name)
        return self.service.call(method, request)
