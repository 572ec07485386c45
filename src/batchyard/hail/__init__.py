"""Hail Batch's interface on batchyard: `import batchyard.hail as hb` for `hailtop.batch`.

>>> import batchyard.hail as hb
>>> batch = hb.Batch("hello")
>>> job = batch.new_job("greet")
>>> job = job.command(f"echo hello > {job.ofile}")
>>> batch.write_output(job.ofile, "hello.txt")
>>> batch.run()  # doctest: +SKIP
"""

from .backend import Backend, LocalBackend, ServiceBackend
from .batch import Batch
from .batch_pool_executor import BatchPoolExecutor
from .exceptions import BatchException, NotHonoured
from .resource import PythonResult, Resource, ResourceFile, ResourceGroup
from .utils import build_python_image, concatenate, plink_merge

__all__ = [
    "Backend",
    "Batch",
    "BatchException",
    "BatchPoolExecutor",
    "LocalBackend",
    "NotHonoured",
    "PythonResult",
    "Resource",
    "ResourceFile",
    "ResourceGroup",
    "ServiceBackend",
    "build_python_image",
    "concatenate",
    "plink_merge",
]
