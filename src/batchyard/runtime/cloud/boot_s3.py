"""Fetches one object from S3, before there is an SDK: the SDK is in that object. See `boot`."""

import hashlib
import hmac
import json
import os
import re
import time
from typing import Any
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener, urlopen


def near(url: str, headers: Any, method: str = "GET") -> Any:
    request = Request(url, None, headers, method=method)
    return build_opener(ProxyHandler({})).open(request, timeout=10).read().decode()


def text_of(path: Any) -> str:
    with open(path) as file:
        return file.read().strip()


def keys(domain: str) -> Any:
    get = os.environ.get
    if get("AWS_ACCESS_KEY_ID"):
        return get("AWS_ACCESS_KEY_ID"), get("AWS_SECRET_ACCESS_KEY"), get("AWS_SESSION_TOKEN")
    if file := get("AWS_WEB_IDENTITY_TOKEN_FILE"):
        url: Any = get("AWS_ENDPOINT_URL_STS") or get("AWS_ENDPOINT_URL") or "https://sts." + domain
        form = {"RoleArn": get("AWS_ROLE_ARN"), "WebIdentityToken": text_of(file)}
        form.update(
            Action="AssumeRoleWithWebIdentity", Version="2011-06-15", RoleSessionName="boot"
        )
        xml = urlopen(url, urlencode(form).encode(), 30).read().decode()
        tags = ("AccessKeyId", "SecretAccessKey", "SessionToken")
        return [re.findall(tag + r">\s*([^<\s]+)", xml)[0] for tag in tags]
    url, path = (get("AWS_CONTAINER_CREDENTIALS_" + kind + "_URI") for kind in ("FULL", "RELATIVE"))
    if url or path:
        url = "http://169.254.170.2" + path if path else str(url)
        name = "AWS_CONTAINER_AUTHORIZATION_TOKEN"
        file = get(name + "_FILE")
        headers = {"Authorization": text_of(file) if file else get(name, "")}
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
    domain = region + ".amazonaws.com" + ".cn" * region.startswith("cn-")
    usual = "https://s3." + domain
    base = bucket.get("endpoint") or get("AWS_ENDPOINT_URL_S3") or get("AWS_ENDPOINT_URL") or usual
    url = urlsplit(base.rstrip("/") + quote(orders["runtime"][4:]))
    key, secret, token = keys(domain)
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
