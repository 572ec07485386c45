"""A worker that a provider runs: it pulls attempts from a queue until it is idle or out of time."""
