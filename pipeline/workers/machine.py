"""How many workers a machine has room for. In a container, its cgroup's limits are what counts."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BYTES_A_WORKER = 512 << 20


def room_for_workers(root: Path = Path("/")) -> int:
    """`root` has the machine's `proc` and `sys`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [
        cores or 1,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_A_WORKER,
    ]
    for folder in _cgroups(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(numbers := _numbers(folder, names)) == 2:
                limits.append(math.ceil(numbers[0] / numbers[1]))
    for folder in _cgroups(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += (number // _BYTES_A_WORKER for number in _numbers(folder, [name]))
    return max(min(limits), 1)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's group and those above it, in both versions. Any may set a limit."""
    mount, own = root / "sys/fs/cgroup", {"": "/", controller: "/"}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= {name: path for name in controllers.split(",") if name in own}
    for name, path in own.items():
        group = Path(path.lstrip("/"))
        yield from (mount / name / one for one in (group, *group.parents))


def _numbers(folder: Path, names: list[str]) -> list[int]:
    """No limit is written as `max` or as -1, and is left out."""
    with suppress(OSError):
        words = " ".join((folder / name).read_text() for name in names).split()
        return [int(word) for word in words if word.isdigit()]
    return []
