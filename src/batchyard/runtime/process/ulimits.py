"""Works out how many jobs fit within this account's limits on open files and on processes."""

from __future__ import annotations

import os
import resource

LEAST_DESCRIPTORS = 128
"""A worker needs so many: it gives its children descriptors with fixed, high numbers."""
_OWN_DESCRIPTORS, _DESCRIPTORS_PER_JOB = 64, 11
_OWN_TASKS, _TASKS_PER_JOB = 24, 4
"""Processes and threads count alike. A script is a shell and a short pipeline."""
_AMPLE_TASKS = 4096


def _room_by_descriptors(jobs: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = LEAST_DESCRIPTORS + _DESCRIPTORS_PER_JOB * min(jobs, 10_000)
    if not 0 <= soft < wanted:
        return jobs
    soft = wanted if hard < 0 else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return (soft - _OWN_DESCRIPTORS) // _DESCRIPTORS_PER_JOB


def _own_tasks() -> int:
    count = 0
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        try:
            if name.isdigit() and os.stat(f"/proc/{name}").st_uid == os.getuid():
                count += len(os.listdir(f"/proc/{name}/task"))
        except OSError:
            continue
    return count


def _room_by_processes(jobs: int) -> int:
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if not os.getuid() or not 0 <= limit < _AMPLE_TASKS + _TASKS_PER_JOB * jobs:
        return jobs
    return (limit - _own_tasks() - _OWN_TASKS) // _TASKS_PER_JOB


def make_room(jobs: int) -> int:
    """Raise the soft limit on open files for `jobs` at once. Returns how many of them fit."""
    return max(min(jobs, _room_by_descriptors(jobs), _room_by_processes(jobs)), 1)
