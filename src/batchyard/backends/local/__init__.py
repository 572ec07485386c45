"""Runs attempts on this machine, in a worker that outlives the driver."""
