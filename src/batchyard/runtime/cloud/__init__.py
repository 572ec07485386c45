"""The runtime on a machine that shares nothing with the driver but a bucket."""

ORDERS = "BATCHYARD_ORDERS"
"""The variable that holds `protocol.records.Orders`, as JSON."""
ARRAY = "BATCHYARD_ARRAY"
"""The variable that holds the array's name."""
EXIT_UNFIT = 82
"""The runtime could not start, and standard error says why."""
SCRATCH_SUFFIX = "-scratch"
"""After the shared volume's path: where a stager may have the volume of `scratch_mount`."""
