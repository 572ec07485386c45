"""What runs beside a job. It imports nothing from the rest of batchyard."""
