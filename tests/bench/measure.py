"""Times whole processes in turn, and watches the memory of each with all its children."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class Measured(NamedTuple):
    seconds: float
    mib: float
    code: int = 0
    errors: str = ""
    cpu_seconds: float = 0


def resident(process):
    total = 0
    with suppress(psutil.NoSuchProcess):
        for one in (process, *process.children(recursive=True)):
            total += one.memory_info().rss
    return total


def cpu_of_children():
    """Of those that have ended, and of their own children."""
    times = os.times()
    return times.children_user + times.children_system


def measure(command, *, max_mib=None, max_seconds=None):
    """Over a cap, the process is killed."""
    with tempfile.TemporaryFile("w+") as errors:
        started, cpu_before, peak = time.perf_counter(), cpu_of_children(), 0
        process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors)
        while True:
            with suppress(psutil.TimeoutExpired):
                code = process.wait(0.05)
                break
            peak = max(peak, resident(process) / 2**20)
            seconds = time.perf_counter() - started
            if (max_mib and peak > max_mib) or (max_seconds and seconds > max_seconds):
                process.kill()
        seconds = time.perf_counter() - started
        errors.seek(0)
        return Measured(seconds, peak, code, errors.read(), cpu_of_children() - cpu_before)


def in_turn(commands, rounds):
    """The median times and the peak memory of each command, by name."""
    found = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            found[name].append(measured := measure(command))
            if measured.code:
                raise SystemExit(f"{name} failed:\n{measured.errors}")
    return {
        name: Measured(
            seconds=statistics.median(one.seconds for one in all_),
            mib=max(one.mib for one in all_),
            cpu_seconds=statistics.median(one.cpu_seconds for one in all_),
        )
        for name, all_ in found.items()
    }
