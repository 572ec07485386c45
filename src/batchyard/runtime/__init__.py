"""What runs beside a job. It needs only the standard library, and none of the rest of batchyard."""
