"""Serializes a Python call: what will run, and the digests that say whether it changed."""
