"""Times 200 short jobs on a private real Kubernetes node: as a bare Indexed Job, and with batchyard.

    python benchmarks/kubernetes.py [--rounds 3] [--jobs 200] [--image busybox:1]

It needs root, what .ci/run installs for Kubernetes, MinIO, and batchyard's `dev` extra.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from harness import BATCHYARD, HERE, Entrant, race

from batchyard.backends.abilities import DEFAULT_IMAGE

BARE = """
name=$(kubectl create -o name -f job.json)
until [ "$(kubectl get $name -o jsonpath={.status.completionTime}{.status.failed})" ]; do sleep 1; done
kubectl get $name -o 'jsonpath=succeeded {.status.succeeded}.'
kubectl delete $name
"""


def bare_job(jobs: int, image: str) -> str:
    """With the core that batchyard asks for, so that as many pods run at once."""
    container = {"name": "job", "image": image, "command": ["sh", "-c", "echo done"]}
    container["resources"] = {"limits": {"cpu": "1"}}
    pod = {"hostNetwork": True, "restartPolicy": "Never", "containers": [container]}
    spec = {"completionMode": "Indexed", "completions": jobs, "parallelism": jobs}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"generateName": "bare-"}}
    return json.dumps(job | {"spec": spec | {"template": {"spec": pod}}})


def entrants(jobs: int, image: str, workdir: str) -> list[Entrant]:
    ours = [BATCHYARD, "map", 'echo "$index" > "$out"', "--output", "out=out/{index}"]
    ours += ["--count", str(jobs), "--on", "kubernetes"]
    for setting in (f"workdir={workdir}", "bucket_secret=bucket", "pod.hostNetwork=true"):
        ours += ["--set", setting]

    def is_right(folder: Path, printed: str) -> bool:
        return all((folder / f"out/{n}").read_text() == f"{n}\n" for n in range(jobs))

    return [
        Entrant(
            "a bare Indexed Job",
            ["sh", "-ec", BARE],
            lambda folder, printed: f"succeeded {jobs}." in printed,
            prepare=lambda folder: (folder / "job.json").write_text(bare_job(jobs, image)),
        ),
        Entrant("batchyard", [*ours, "--image", image], is_right),
        Entrant("batchyard, 2 workers", [*ours, "--workers", "2"], is_right),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--image", default=DEFAULT_IMAGE, help="busybox:1 needs a stager.")
    given = parser.parse_args()
    sys.path.append(str(HERE.parent / "tests"))
    from testbeds import buckets
    from testbeds.kubernetes import Namespace, Node

    with Node() as node, buckets.minio() as port, tempfile.TemporaryDirectory() as folder:
        endpoint = f"http://127.0.0.1:{port}"
        buckets.s3_client(endpoint).create_bucket(Bucket="bench")
        namespace = Namespace(node, port, Path(folder))
        namespace.log_in({"token": node.token})
        os.environ.update(
            KUBECONFIG=str(namespace.kubeconfig),
            KUBECACHEDIR=folder,
            PATH=f"/opt/kubernetes/bin:{os.environ['PATH']}",
            AWS_ENDPOINT_URL_S3=endpoint,
            AWS_ACCESS_KEY_ID=buckets.KEY,
            AWS_SECRET_ACCESS_KEY=buckets.SECRET,
            AWS_EC2_METADATA_DISABLED="true",
        )
        race("Pulling the images", entrants(1, given.image, "s3://bench/work"), 1, False, folder)
        title = f"{given.jobs} short jobs in {given.image}, on one node of {os.cpu_count()} cores"
        race(
            title, entrants(given.jobs, given.image, "s3://bench/work"), given.rounds, False, folder
        )


if __name__ == "__main__":
    main()
