"""Looks into live values: their sizes, their digests, and whether they have changed."""
