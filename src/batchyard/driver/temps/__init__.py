"""Removing `Temp` outputs and downloads that no job needs, and remaking a removed `Temp`."""
