"""The config files of Google's python-batch: as Google Batch jobs, or as batches on any target."""
