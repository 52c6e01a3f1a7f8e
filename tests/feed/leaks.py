"""Noticing threads and workers that outlive a pass."""

import multiprocessing
import threading
import time


def running():
    threads = [thread for thread in threading.enumerate() if thread.name == "nbgpu-fetch"]
    return {*threads, *multiprocessing.active_children()}


def assert_stopped(before, seconds=5):
    deadline = time.monotonic() + seconds
    while running() - before and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not running() - before
