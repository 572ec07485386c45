"""A gRPC server on loopback for any services, which records calls and can sabotage them."""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import grpc


class Fault(Exception):
    """Raised by a method, to answer with a status such as "NOT_FOUND"."""

    def __init__(self, code, message):
        self.code, self.message = code, message


class Server:
    def __init__(self, certificate=None):
        """With the path of a certificate and its key, it speaks TLS."""
        self.calls, self._rules, self._crashes, self._held = [], [], [], []
        self._lock = threading.Lock()
        self._server = grpc.server(ThreadPoolExecutor(32))
        if certificate:
            tls = grpc.ssl_server_credentials([(certificate.read_bytes(),) * 2])
            port = self._server.add_secure_port("127.0.0.1:0", tls)
        else:
            port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"
        self.url = f"{'https' if certificate else 'http'}://{self.address}"
        self.authorizations = []

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        for released in self._held:
            released.set()
        self._server.stop(1).wait()
        assert not self._crashes, "".join(self._crashes)

    def add(self, service, methods):
        """`methods` maps a name to the type of its request, and a function from that to the answer.

        Messages may be plain protobuf's or proto-plus's. A service may join at any time.
        """
        handlers = {
            name: grpc.unary_unary_rpc_method_handler(
                self._handler(name, function),
                getattr(kind, "deserialize", None) or kind.FromString,
                _serialized,
            )
            for name, (kind, function) in methods.items()
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, handlers)]
        )

    def _handler(self, name, function):
        def handle(request, context):
            with self._lock:
                self.calls.append((name, request))
                self.authorizations.append(dict(context.invocation_metadata()).get("authorization"))
                rule = next((r for r in self._rules if r[0] in (name, "any") and r[2]), None)
                if rule:
                    rule[2] -= 1
            try:
                return rule[1](lambda: function(request)) if rule else function(request)
            except Fault as fault:
                context.abort(grpc.StatusCode[fault.code], fault.message)
            except Exception:
                self._crashes.append(traceback.format_exc())
                raise

        return handle

    def requests(self, method):
        return [request for name, request in self.calls if name == method]

    def on(self, method, act, times=None):
        """Have `act(serve)` answer, where `serve()` does what was asked. "any" is every method."""
        self._rules.append([method, act, float("inf") if times is None else times])

    def mend(self):
        self._rules.clear()

    def fail(self, method, code="UNAVAILABLE", message="It went wrong.", times=None, late=False):
        """With `late` the call takes effect, and only its answer is lost."""

        def act(serve):
            if late:
                serve()
            raise Fault(code, message)

        self.on(method, act, times)

    def hold(self, method, times=None):
        """Keep answers back, after the calls took effect. Returns two events."""
        arrived, released = threading.Event(), threading.Event()
        self._held.append(released)

        def act(serve):
            answer = serve()
            arrived.set()
            released.wait(120)
            return answer

        self.on(method, act, times)
        return arrived, released


def _serialized(message):
    kind = type(message)
    return kind.serialize(message) if hasattr(kind, "serialize") else message.SerializeToString()
