"""Runs a job in a container: one that we start through an engine, or a provider's beside ours."""
