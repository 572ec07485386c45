"""Conda environments and Python requirements: what was asked for, the lock file, and the builds.

It knows nothing of jobs. Only `worker`, a process of its own, imports py-rattler.
"""
