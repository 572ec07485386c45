"""Moves what an attempt needs to machines that do not see the driver's files, and its logs back."""
