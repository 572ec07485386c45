"""Reads the user's code: its modules, their statements, and what each of those uses."""
