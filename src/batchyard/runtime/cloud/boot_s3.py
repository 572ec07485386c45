"""Fetches one object from S3, before there is an SDK: the SDK is in that object. See `boot`."""

import hashlib
import hmac
import json
import os
import time
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import ProxyHandler, Request, build_opener, urlopen


def near(url: str, headers: Any, method: str = "GET") -> Any:
    request = Request(url, None, headers, method=method)
    return build_opener(ProxyHandler({})).open(request, timeout=10).read().decode()


def keys() -> Any:
    get = os.environ.get
    if get("AWS_ACCESS_KEY_ID"):
        return get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY"), get("AWS_SESSION_TOKEN")
    url, path = (get("AWS_CONTAINER_CREDENTIALS_" + kind + "_URI") for kind in ("FULL", "RELATIVE"))
    if url or path:
        url = "http://169.254.170.2" + path if path else str(url)
        headers = {"Authorization": get("AWS_CONTAINER_AUTHORIZATION_TOKEN", "")}
    elif get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise OSError("there are no credentials")
    else:
        url = "http://169.254.169.254/latest/"
        token = near(url + "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
        url += "meta-data/iam/security-credentials/"
        headers = {"X-aws-ec2-metadata-token": token}
        url += near(url, headers).split()[0]
    found = json.loads(near(url, headers))
    return found["AccessKeyId"], found["SecretAccessKey"], found.get("Token")


def fetch(orders: Any) -> Any:
    get, bucket = os.environ.get, orders["bucket"]
    here = get("AWS_REGION") or get("AWS_DEFAULT_REGION") or "us-east-1"
    region = bucket.setdefault("region", here)
    usual = "https://s3." + region + ".amazonaws.com" + ".cn" * region.startswith("cn-")
    base = bucket.get("endpoint") or get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL") or usual
    url = urlsplit(base.rstrip("/") + quote(orders["runtime"][4:]))
    key, secret, token = keys()
    now, empty = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), hashlib.sha256().hexdigest()
    headers = {"host": url.netloc, "x-amz-content-sha256": empty, "x-amz-date": now}
    if bucket.get("requester_pays"):
        headers["x-amz-request-payer"] = "requester"
    if token:
        headers["x-amz-security-token"] = token
    names, scope = ";".join(headers), now[:8] + "/" + region + "/s3/aws4_request"
    lines = [name + ":" + text for name, text in headers.items()]
    digest = hashlib.sha256("\n".join(["GET", url.path, "", *lines, "", names, empty]).encode())
    signed = ("AWS4" + secret).encode()
    for part in [
        *scope.split("/"),
        "\n".join(["AWS4-HMAC-SHA256", now, scope, digest.hexdigest()]),
    ]:
        signed = hmac.new(signed, part.encode(), "sha256").digest()
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={key}/{scope},SignedHeaders={names},Signature={signed.hex()}"
    )
    try:
        return urlopen(Request(url.geturl(), None, headers), timeout=60).read()
    except OSError as error:
        bucket["region"] = getattr(error, "headers", {}).get("x-amz-bucket-region") or region
        raise
