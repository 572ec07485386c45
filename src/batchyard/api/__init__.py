"""What users call: batches, jobs and the executor."""
