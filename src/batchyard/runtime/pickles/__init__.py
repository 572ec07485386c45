"""Loads serialized calls with the user's modules, and serializes what they return or raise."""
