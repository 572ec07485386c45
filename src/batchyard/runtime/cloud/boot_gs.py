"""Fetches one object from GCS, before there is a runtime to do it. See `boot`."""

import json
import os
from typing import Any
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener, urlopen


def fetch(orders: Any) -> Any:
    emulator, headers = os.environ.get("STORAGE_EMULATOR_HOST"), {}
    if not emulator:
        host = os.environ.get("GCE_METADATA_HOST", "169.254.169.254")
        url = "http://" + host + "/computeMetadata/v1/instance/service-accounts/default/token"
        request = Request(url, None, {"Metadata-Flavor": "Google"})
        token = json.load(build_opener(ProxyHandler({})).open(request, timeout=10))["access_token"]
        headers["Authorization"] = "Bearer " + token
    base = orders["bucket"].get("endpoint") or emulator or "https://storage.googleapis.com"
    bucket, name = orders["runtime"][5:].split("/", 1)
    url = base.rstrip("/") + "/download/storage/v1/b/" + bucket + "/o/" + quote(name, "")
    url += "?alt=media"
    if orders["bucket"].get("requester_pays"):
        url += "&userProject=" + quote(orders["bucket"].get("project", ""))
    return urlopen(Request(url, None, headers), timeout=60).read()
