"""Turns the calls that add jobs into job specs."""
