"""Assertions about child processes."""

import time

import psutil


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_processes_exit(processes, timeout=10):
    deadline = time.monotonic() + timeout
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(is_running, processes))
    for process in survivors:
        process.kill()
    assert not survivors
