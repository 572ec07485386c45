"""Moves files between this machine and the file systems of `filesystems`."""
