"""Starts, watches and ends the processes of jobs. It knows nothing of an attempt's steps."""
