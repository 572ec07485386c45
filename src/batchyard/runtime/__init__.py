"""What runs beside a job. It needs only the standard library, and none of the rest of batchyard."""

FORMAT = 1
"""The version of the two formats in `formats`."""
STAGING_PREFIX = "BATCHYARD_STAGING_"
"""Begins the names of variables that transfers use, and that no job inherits."""
