"""Measures whole batches that move objects, against the SDK on the same server, as ratios.

It starts the tests' own servers on loopback, so it needs the `dev` extra and MinIO.
"""

import argparse
import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from testbeds import buckets

BATCH = """
import sys
from batchyard import Batch
batch = Batch("transfers")
script, kind, url = sys.argv[1:]
batch.shell(script, **{kind: {"it": url}})
batch.run(quiet=True)
"""
SDK = {
    "s3": """
import boto3, os, sys
client = boto3.client("s3")
def get(key, path):
    with open(path, "wb") as file:
        file.write(client.get_object(Bucket="bench", Key=key)["Body"].read())
def put(path, key):
    with open(path, "rb") as file:
        client.put_object(Bucket="bench", Key=key, Body=file)
def get_large(key, path): client.download_file("bench", key, path)
def put_large(path, key): client.upload_file(path, "bench", key)
""",
    "gs": """
import os, sys
from google.cloud.storage import Client
bucket = Client().bucket("bench")
def get_large(key, path): bucket.blob(key).download_to_filename(path)
def put_large(path, key): bucket.blob(key).upload_from_filename(path)
""",
}


def delayed(port, seconds):
    """A port that leads to `port`, where all that a client sends arrives `seconds` late."""

    async def carry(reader, writer, delay):
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                loop.call_later(delay, writer.write, data) if delay else writer.write(data)
        loop.call_later(delay, writer.close)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer, seconds), carry(far_reader, writer, 0))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]


def measure(*arguments):
    """Run Python in a new folder. Returns seconds, and the peak of all its processes' memory."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        began, peak = time.monotonic(), 0
        process = psutil.Popen([sys.executable, "-c", *arguments], cwd=folder)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
        if process.returncode:
            sys.exit("a measured program failed")
        return time.monotonic() - began, peak


def large(scheme, size, folder):
    source = folder / "large"
    with source.open("wb") as file:
        for start in range(0, size, 1 << 20):
            file.write(os.urandom(min(1 << 20, size - start)))
    url, sdk = f"{scheme}://bench/large", SDK[scheme]
    races = {
        "up": ((f'ln "{source}" "$it"', "outputs", url), f"put_large('{source}', 'plain')"),
        "down": ((f'cmp "{source}" "$it"', "inputs", url), "get_large('plain', 'file')"),
    }
    for way, (ours, theirs) in races.items():
        (seconds, peak), (floor, their_peak) = measure(BATCH, *ours), measure(sdk + theirs)
        print(
            f"{scheme}, {size / 1e9:g} GB {way}: peak {peak / 1e6:.0f} MB, {peak / size:.3f} of the "
            f"object and {peak / their_peak:.2f}x the SDK's; time {seconds / floor:.2f}x the SDK's "
            f"({seconds:.1f} s against {floor:.1f} s)",
            flush=True,
        )


def small(count, latency, port, folder):
    os.environ["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{delayed(port, latency / 1000)}"
    source, url = folder / "small", "s3://bench/small/"
    source.mkdir()
    for number in range(count):
        (source / str(number)).write_bytes(os.urandom(4096))
    loop = f"for n in range({count}): "
    races = {
        "up": (
            (f'ln "{source}"/* "$it"', "outputs", url),
            f"put(f'{source}/{{n}}', f'loop/{{n}}')",
        ),
        "down": ((f'diff -r "{source}" "$it/"', "inputs", url), "get(f'loop/{n}', str(n))"),
    }
    for way, (ours, theirs) in races.items():
        seconds, floor = measure(BATCH, *ours)[0], measure(SDK["s3"] + loop + theirs)[0]
        print(
            f"s3, {count:,} objects of 4 KiB {way}, {latency:g} ms added: {floor / seconds:.1f}x as "
            f"fast as a loop over the SDK ({seconds:.1f} s against {floor:.1f} s)",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="large, small or large-gcs; by default all")
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--latency", type=float, default=20, help="in milliseconds")
    arguments = parser.parse_args()
    size = int(arguments.gigabytes * 1e9)
    if unknown := set(arguments.parts) - {"large", "small", "large-gcs"}:
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in [name for name in os.environ if name.startswith(("AWS_", "BATCHYARD_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=buckets.KEY,
        AWS_SECRET_ACCESS_KEY=buckets.SECRET,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_GCE_CHECK="true",
        GCE_METADATA_HOST="127.0.0.1:9",
        GCE_METADATA_IP="127.0.0.1:9",
        CLOUDSDK_CONFIG="/nonexistent",
        XDG_CONFIG_HOME="/nonexistent",
    )
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    for part in arguments.parts or ("small", "large", "large-gcs"):
        server = buckets.gcs_emulator if part == "large-gcs" else buckets.minio
        with tempfile.TemporaryDirectory(prefix="bench-") as folder, server() as port:
            endpoint = f"http://127.0.0.1:{port}"
            os.environ.update(AWS_ENDPOINT_URL_S3=endpoint, STORAGE_EMULATOR_HOST=endpoint)
            if part == "large-gcs":
                subprocess.run(
                    [sys.executable, "-c", SDK["gs"] + "bucket.create(project='none')"], check=True
                )
                # The emulator takes quadratic time over an upload in chunks.
                large("gs", size // 4, Path(folder))
                continue
            buckets.s3_client(endpoint).create_bucket(Bucket="bench")
            if part == "large":
                large("s3", size, Path(folder))
            else:
                small(arguments.count, arguments.latency, port, Path(folder))


if __name__ == "__main__":
    main()
