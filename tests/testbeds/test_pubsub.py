"""The fake Pub/Sub keeps the rules that code must cope with, as seen by the real client."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from google.api_core.exceptions import InvalidArgument, NotFound
from google.cloud import pubsub_v1

from testbeds.pubsub.service import DAY

TOPIC, SUBSCRIPTION = "projects/p/topics/work", "projects/p/subscriptions/work"


class Client:
    def __init__(self, service):
        self.service = service
        options = pubsub_v1.types.PublisherOptions(enable_message_ordering=True)
        self.publisher = pubsub_v1.PublisherClient(publisher_options=options)
        self.subscriber = pubsub_v1.SubscriberClient()
        self.publisher.create_topic(name=TOPIC)

    def subscribe(self, name=SUBSCRIPTION, **settings):
        self.subscriber.create_subscription({"name": name, "topic": TOPIC, **settings})

    def publish(self, *texts, key=""):
        for text in texts:
            self.publisher.publish(TOPIC, text.encode(), ordering_key=key).result()

    def pull(self, most=10):
        answer = self.subscriber.pull(subscription=SUBSCRIPTION, max_messages=most)
        return {each.message.data.decode(): each.ack_id for each in answer.received_messages}

    def acknowledge(self, *ack_ids):
        self.subscriber.acknowledge(subscription=SUBSCRIPTION, ack_ids=ack_ids)

    def extend(self, ack_id, seconds):
        self.subscriber.modify_ack_deadline(
            subscription=SUBSCRIPTION, ack_ids=[ack_id], ack_deadline_seconds=seconds
        )

    def post(self, path, **body):
        request = Request(f"http://{self.service.address}/v1/{path}", json.dumps(body).encode())
        with urlopen(request) as answer:
            return json.load(answer)


@pytest.fixture
def client(pubsub):
    pubsub.pull_wait = 0
    return Client(pubsub)


def test_a_message_before_the_subscription_is_lost(client):
    client.publish("early")
    client.subscribe()
    client.publish("late")
    assert list(client.pull()) == ["late"]


def test_a_message_comes_again_after_its_deadline_or_a_nack(client):
    client.subscribe(ack_deadline_seconds=100)
    client.publish("a", "b", "c")
    first = client.pull()
    client.extend(first["a"], 600)
    client.extend(first["b"], 0)
    assert list(client.pull()) == ["b"]
    client.service.skip(101)
    assert list(client.pull()) == ["b", "c"]
    with pytest.raises(InvalidArgument):
        client.extend(first["a"], 601)


def test_an_ordering_key_has_one_batch_out_at_a_time(client):
    client.subscribe(enable_message_ordering=True, ack_deadline_seconds=600)
    client.publish("0", "1", key="k")
    first = client.pull(1)
    assert client.pull(1) == {}
    client.acknowledge(first["0"])
    assert list(client.pull(1)) == ["1"]


def test_a_stale_ack_id_fails_where_delivery_is_exactly_once(client):
    client.subscribe(enable_exactly_once_delivery=True)
    client.publish("a")
    stale = client.pull()["a"]
    client.service.skip(61)
    with pytest.raises(InvalidArgument):
        client.acknowledge(stale)
    client.acknowledge(client.pull()["a"])
    assert client.service.backlog(SUBSCRIPTION) == []


def test_messages_and_idle_subscriptions_expire(client):
    client.subscribe()
    client.publish("a")
    client.service.skip(8 * DAY)
    assert client.pull() == {}
    client.service.skip(32 * DAY)
    with pytest.raises(NotFound):
        client.pull()


@pytest.mark.parametrize("name", ["ab", "1st", "google-x", "x" * 256])
def test_a_subscriptions_name_has_rules(client, name):
    with pytest.raises(InvalidArgument):
        client.subscribe(f"projects/p/subscriptions/{name}")


def test_rest_serves_the_same_messages_and_limits(client):
    client.subscribe()
    client.post(f"{TOPIC}:publish", messages=[{"data": "YQ=="}])
    client.service.empty_pulls = 1
    assert client.post(f"{SUBSCRIPTION}:pull", maxMessages=1) == {}
    client.post(f"{SUBSCRIPTION}:acknowledge", ackIds=[client.pull()["a"]])
    assert client.service.backlog(SUBSCRIPTION) == []
    with pytest.raises(HTTPError, match="400"):
        client.post(f"{TOPIC}:publish", messages=[{"data": "YQ=="}] * 1001)
