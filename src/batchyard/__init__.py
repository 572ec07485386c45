"""Run batches of shell and Python jobs, and reuse finished work."""

__version__ = "0.1.0"
