"""moto's EC2 on a loopback port, with what moto lacks: client tokens, capacity and slow listings.

Its subnets are loopback networks, so every address that it gives out is this machine's.
"""

import functools
import itertools
import os
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode
from xml.etree import ElementTree

os.environ.setdefault("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")  # they take seconds to load

REGION = "eu-west-1"
LAUNCHES = ("RunInstances", "CreateFleet")

_accounts = itertools.count(100_000_000_000)
_moto_lock = threading.RLock()


class LostAnswer(Exception):
    """Raised by a `before` or `after` callback, it makes the server hang up."""


class Refusal(Exception):
    """Raised by a `before` callback, it becomes EC2's error."""

    def __init__(self, code, status=400):
        self.code, self.status = code, status


class FakeEc2:
    """An account of its own. Tests steer it through the attributes set here."""

    def __init__(self):
        from moto.ec2 import ec2_backends

        self.capacity = {}  # launch template -> how many of its instances may run at once
        self.shortage = "InsufficientInstanceCapacity"
        self.unlisted_for = 0  # a new instance is left out of so many listings,
        self.addressless_for = 0  # and then has no address in so many
        self.before = self.after = lambda action, params: None
        self.on_start = self.on_end = lambda instance: None
        self.calls = []

        self._account = str(next(_accounts))
        self._answers = {}
        self._listings = {}
        self._templates = {}
        self._running = {}
        with _moto_lock:
            self._backend = ec2_backends[self._account][REGION]
            vpc = self._backend.create_vpc("127.77.0.0/16")
            self.subnets = [
                self._backend.create_subnet(vpc.id, f"127.77.{n}.0/24", REGION + zone).id
                for n, zone in enumerate("ab")
            ]
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add_templates(self, cluster, config):
        for queue, resources in config.items():
            for name, resource in resources.items():
                params = {
                    "Action": "CreateLaunchTemplate",
                    "LaunchTemplateName": f"{cluster}-{queue}-{name}",
                    "LaunchTemplateData.ImageId": "ami-12345678",
                    "LaunchTemplateData.InstanceType": resource["Instances"][0]["InstanceType"],
                }
                assert self._moto(params)[0] == 200

    def start_other(self, tags):
        """Start an instance that the code under test did not launch, and return its id."""
        with _moto_lock:
            params = {"Action": "RunInstances", "MinCount": 1, "MaxCount": 1}
            params |= {"ImageId": "ami-12345678", "SubnetId": self.subnets[0]}
            self._moto(params)
            instance = self._backend.all_instances()[-1]
            instance.add_tags(tags)
            self._notice_changes("")
            return instance.id

    def end(self, id, reason="Server.SpotInstanceTermination"):
        """End an instance as EC2 itself would."""
        with _moto_lock:
            self._backend.terminate_instances([id])
            self._backend.get_instance(id).state_reason.code = reason
            self._notice_changes("")

    def running(self):
        with _moto_lock:
            return set(self._running)

    def launched(self):
        """The launch template of every instance there ever was, by id."""
        with _moto_lock:
            return dict(self._templates)

    def count(self, *actions):
        return sum(action in actions for action, _ in self.calls)

    def answer(self, params):
        action = params["Action"]
        self.calls.append((action, params))
        try:
            self.before(action, params)
            with _moto_lock:
                if action in LAUNCHES:
                    status, body = self._launch_once(params)
                elif action == "DescribeInstances":
                    status, body = self._describe(params)
                elif action == "DescribeInstanceTypes":
                    status, body = self._moto(params)
                else:
                    status, body = self._terminate(params)
        except Refusal as refusal:
            return _error(refusal.code, refusal.status)
        self.after(action, params)
        assert all(a.startswith("127.") for a in re.findall("<privateIpAddress>([^<]+)", body))
        return status, body

    def _launch_once(self, params):
        if len(params["ClientToken"]) > 64:
            raise Refusal("InvalidParameterValue")
        if params["ClientToken"] not in self._answers:
            self._answers[params["ClientToken"]] = params, self._launch(dict(params))
        first, answer = self._answers[params["ClientToken"]]
        if first != params:
            raise Refusal("IdempotentParameterMismatch")
        if set(re.findall("<instanceId>([^<]+)", answer[1])) - self._running.keys():
            raise Refusal("IdempotentInstanceTerminated")
        return answer

    def _launch(self, params):
        template = next(v for k, v in params.items() if k.endswith(".LaunchTemplateName"))
        in_use = sum(self._templates[id] == template for id in self._running)
        room = max(self.capacity.get(template, 10_000) - in_use, 0)
        if params["Action"] == "RunInstances":
            if room < int(params["MinCount"]):
                raise Refusal(self.shortage)
            count = min(room, int(params["MaxCount"]))
            answer = self._moto(params | {"MinCount": count, "SubnetId": self.subnets[0]})
        else:
            answer = self._create_fleet(params, room)
        self._notice_changes(template)
        return answer

    def _create_fleet(self, params, room):
        options = {k.split(".")[-1]: v for k, v in params.items() if "Options." in k}
        single = "true" in (options["SingleInstanceType"], options["SingleAvailabilityZone"])
        if "MinTargetCapacity" in options and not single:
            raise Refusal("InvalidParameterCombination")
        total = "TargetCapacitySpecification.TotalTargetCapacity"
        count = min(room, int(params[total]))
        if count >= int(options.get("MinTargetCapacity", 1)):
            default = {"SpotOptions.AllocationStrategy": "lowest-price"}  # moto needs it said
            status, body = self._moto(default | params | {total: count})
        else:
            request = f"<requestId>{uuid.uuid4()}</requestId>"
            status, body = 200, f"<CreateFleetResponse>{request}</CreateFleetResponse>"
        if count < int(params[total]):
            error = f"<errorCode>{self.shortage}</errorCode><errorMessage>No more.</errorMessage>"
            end = "</CreateFleetResponse>"
            body = body.replace(end, f"<errorSet><item>{error}</item></errorSet>{end}")
        return status, body

    def _describe(self, params):
        if any(re.fullmatch(r"Filter\.\d+\.Value\.201", key) for key in params):
            raise Refusal("FilterLimitExceeded")
        status, body = self._moto(params)
        root = ElementTree.fromstring(re.sub(r' xmlns="[^"]*"', "", body))
        for instances in root.iter("instancesSet"):
            for item in list(instances):
                id = item.findtext("instanceId")
                listings = self._listings[id] = self._listings.get(id, 0) + 1
                if listings <= self.unlisted_for:
                    instances.remove(item)
                elif listings <= self.unlisted_for + self.addressless_for:
                    for tag in ("privateIpAddress", "privateDnsName", "networkInterfaceSet"):
                        item.remove(item.find(tag))
        return status, ElementTree.tostring(root, encoding="unicode")

    def _terminate(self, params):
        assert params["Action"] == "TerminateInstances", "the documented policy allows no more"
        ids = [value for key, value in params.items() if key.startswith("InstanceId.")]
        if not set(ids) <= set(self._templates):
            raise Refusal("InvalidInstanceID.NotFound")
        answer = self._moto(params)
        self._notice_changes("")
        return answer

    def _notice_changes(self, template):
        for instance in self._backend.all_instances():
            if instance.id not in self._templates:
                self._templates[instance.id] = template
                self._running[instance.id] = instance
                self.on_start(instance)
            elif instance.state == "terminated" and self._running.pop(instance.id, None):
                self.on_end(instance)

    def _moto(self, params):
        with _moto_lock:
            answer = _moto_app().post(
                base_url=f"https://ec2.{REGION}.amazonaws.com",  # in process: it tells the region
                data=urlencode({"Version": "2016-11-15"} | params),
                content_type="application/x-www-form-urlencoded",
                headers={"x-moto-account-id": self._account},
            )
        return answer.status_code, answer.text


@functools.cache
def _moto_app():
    from moto.server import create_backend_app

    return create_backend_app("ec2").test_client()


def _error(code, status):
    error = f"<Error><Code>{code}</Code><Message>It was refused.</Message></Error>"
    return status, f"<Response><Errors>{error}</Errors><RequestID>req-1</RequestID></Response>"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        try:
            status, body = self.server.fake.answer(dict(parse_qsl(form)))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body.encode())))
            self.end_headers()
            self.wfile.write(body.encode())
        except (LostAnswer, ConnectionError):
            pass

    def log_message(self, *_):
        pass
