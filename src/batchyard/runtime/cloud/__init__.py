"""The runtime on a machine that shares nothing with the driver but a bucket."""

ORDERS = "BATCHYARD_ORDERS"
"""The variable that holds `formats.Orders`, as JSON."""
ARRAY = "BATCHYARD_ARRAY"
"""The variable that holds the array's name."""
CANCELLED = "cancelled"
"""The object in an array's folder that lists the indexes that are to stop."""
EXIT_UNFIT = 82
"""The runtime could not start, and standard error says why."""
