"""Runs tasks in this process and its helpers, or on a Dask cluster.

The local pool is our own, as a job that is killed must leave nothing running. The workers of
`concurrent.futures` and of loky outlive a `kill -9` of their parent, but a helper ends when its
pipe does. The standard pools also import the caller's main script again, and cannot give a child
its own environment.
"""

import atexit
import gc
import math
import os
import pickle
import subprocess
import sys
import threading
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, as_completed
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple, TypeVar

from pipeline.support.errors import TransientError, UsageError
from pipeline.support.storage import redact

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
Progress = Callable[[str, int, int], None]
"""A callback that takes the name of a stage, its finished tasks, and its total of tasks."""

_MIN_INPUT_BYTES_PER_WORKER = 8 << 20
_SECONDS_TO_FIND_A_WORKER = 60
_MEMORY_PER_WORKER = 512 << 20
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def collect_garbage_seldom() -> None:
    """Collects rarely, and not at exit: imports and rows make many objects, but few cycles."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def become_a_worker(polars_threads: int = 1) -> None:
    """Tunes threads and allocators. Call it in our own processes only, before the engine loads."""
    # With one process a core, more threads would only get in each other's way.
    os.environ.update(_ONE_THREAD, POLARS_MAX_THREADS=str(polars_threads))
    # Arrow's own allocator keeps clearing fresh pages, where the system's reuses NumPy's.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Allocates and frees one large block. Until glibc has seen a larger block freed, it returns
    # large blocks to the system at once, and each batch would fault their pages in again.
    bytes(31 << 20)


class Call(NamedTuple):
    future: Future[Any]
    function: Callable[[Any], Any]
    task: Any


class HelperProcess:
    """A child process that, once it has started, runs calls from a queue that others may share."""

    def __init__(self, calls: SimpleQueue[Call | None]) -> None:
        self._calls = calls
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Ctrl-C is for the parent alone, which then ends its helpers.
            start_new_session=True,
        )
        pipes = self._process.stdin, self._process.stdout
        threading.Thread(target=self._forward_calls, args=pipes, daemon=True).start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._calls.put(None)

    def _forward_calls(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        with suppress(BrokenPipeError), requests, replies:
            replies.read(1)
            while call := self._calls.get():
                try:
                    pickle.dump((call.function, call.task), requests)
                    requests.flush()
                    result, error = pickle.load(replies)
                except (OSError, EOFError, pickle.UnpicklingError):
                    code = self._process.wait()
                    error = TransientError(
                        f"a worker process was lost (exit code {code}); out of memory?"
                    )
                except Exception as pickling_error:
                    error = pickling_error
                if error is None:
                    call.future.set_result(result)
                else:
                    call.future.set_exception(error)


def _run_helper() -> None:
    collect_garbage_seldom()
    become_a_worker()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    requests: SimpleQueue[tuple[Callable[[Any], Any], Any]] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    # Calls go to any helper that has sent "+" for ready, so the slow imports come first.
    for module in ("pipeline.read.intake", "pipeline.job.shard"):
        import_module(module)

    replies.write(b"+")
    while True:
        replies.flush()
        function, task = requests.get()
        try:
            result, error = function(task), None
        except Exception as raised:
            raised.add_note(traceback.format_exc())
            result, error = None, raised
        pickle.dump((result, error), replies)


class Workers(AbstractContextManager["Workers"]):
    count: int

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress or (lambda stage, done, total: None)

    def map(
        self, stage: str, function: Callable[[_Task], _Result], tasks: Sequence[_Task]
    ) -> list[_Result]:
        """Returns the results in the order of the tasks. The first error is raised at once."""
        results: dict[int, _Result] = {}
        if tasks:
            self._progress(stage, 0, len(tasks))
        for index, result in self._run(function, tasks):
            results[index] = result
            self._progress(stage, len(results), len(tasks))
        return [results[index] for index in range(len(tasks))]

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None:
        """Stops the workers, and so frees their memory. It may be called again."""

    @abstractmethod
    def _run(
        self, function: Callable[[Any], Any], tasks: Sequence[Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yields each task's index and result, as they finish."""


class LocalWorkers(Workers):
    """This process and its helpers. A small run starts none, and a large one need not wait."""

    def __init__(self, count: int, at_first: int, progress: Progress | None) -> None:
        """Starts with `at_first` workers, and grows to `count` once there are tasks for them."""
        super().__init__(progress)
        self.count = count
        self._calls: SimpleQueue[Call | None] = SimpleQueue()
        self._helpers: list[HelperProcess] = []
        self._grow(at_first)

    def close(self) -> None:
        while self._helpers:
            self._helpers.pop().stop()

    def _grow(self, count: int) -> None:
        while len(self._helpers) < count - 1:
            self._helpers.append(HelperProcess(self._calls))

    def _run(
        self, function: Callable[[Any], Any], tasks: Sequence[Any]
    ) -> Iterator[tuple[int, Any]]:
        self._grow(min(self.count, len(tasks)))
        waiting: dict[Future[Any], int] = {Future(): index for index in range(len(tasks))}
        for future, task in zip(waiting, tasks, strict=True):
            self._calls.put(Call(future, function, task))
        with suppress(Empty):
            while call := self._calls.get_nowait():
                call.future.set_result(function(call.task))
                for future in [future for future in waiting if future.done()]:
                    yield waiting.pop(future), future.result()
        for future in as_completed(waiting):
            yield waiting[future], future.result()


class _ClusterWorkers(Workers):
    def __init__(self, scheduler: str, progress: Progress | None) -> None:
        super().__init__(progress)
        try:
            import distributed
        except ImportError:
            raise UsageError("--scheduler needs Dask: install twindiff[dask]") from None
        self._dask: Any = distributed
        try:
            self._client = self._dask.Client(scheduler, set_as_default=False)
            self._client.wait_for_workers(1, timeout=_SECONDS_TO_FIND_A_WORKER)
        except (OSError, ValueError) as error:
            raise TransientError(redact(f"no Dask workers at {scheduler}: {error}")) from None
        self.count = sum(self._client.nthreads().values())

    def close(self) -> None:
        self._client.close()

    def _run(
        self, function: Callable[[Any], Any], tasks: Sequence[Any]
    ) -> Iterator[tuple[int, Any]]:
        # Dask would otherwise take the tasks apart, and reuse the results of equal ones.
        futures = [self._client.submit(partial(function, task), pure=False) for task in tasks]
        positions = {future.key: index for index, future in enumerate(futures)}
        try:
            for future in self._dask.as_completed(futures, loop=self._client.loop):
                yield positions[future.key], future.result()
        except (self._dask.KilledWorker, CancelledError) as error:
            raise TransientError(f"the cluster lost a task: {error}") from None


def start_workers(
    wanted: int | None,
    scheduler: str | None,
    input_bytes: int,
    progress: Progress | None,
    *,
    may_grow: bool = False,
) -> Workers:
    """Starts as many workers as the input is worth. `may_grow` says the input may prove larger."""
    if scheduler is not None:
        return _ClusterWorkers(scheduler, progress)
    worthwhile = max(input_bytes // _MIN_INPUT_BYTES_PER_WORKER, 1)
    max_count = max_worker_count()
    count = wanted or (max_count if may_grow else min(max_count, worthwhile))
    return LocalWorkers(count, min(count, worthwhile), progress)


def max_worker_count(root: Path = Path("/")) -> int:
    """Returns how many workers the cores and the memory allow. `root` has `proc` and `sys`.

    loky's `cpu_count` reads only the topmost cgroup, so it misses the quota of a systemd service
    or slice. Nor does it know of memory, whose limit kills a run where a quota only slows it.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [cores or 1, memory // _MEMORY_PER_WORKER]
    for folder in _cgroup_folders(root, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(numbers := _read_limits(folder, names)) == 2:
                limits.append(math.ceil(numbers[0] / numbers[1]))
    for folder in _cgroup_folders(root, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += (number // _MEMORY_PER_WORKER for number in _read_limits(folder, [name]))
    return max(min(limits), 1)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its parents, in v1 and v2. Any may set a limit."""
    mount, own = root / "sys/fs/cgroup", {"": "/", controller: "/"}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= {name: path for name in controllers.split(",") if name in own}
    for name, path in own.items():
        group = Path(path.lstrip("/"))
        yield from (mount / name / folder for folder in (group, *group.parents))


def _read_limits(folder: Path, names: list[str]) -> list[int]:
    """Returns the numbers in a cgroup's files, but not `max` or -1, which mean no limit."""
    with suppress(OSError):
        words = " ".join((folder / name).read_text() for name in names).split()
        return [int(word) for word in words if word.isdigit()]
    return []


if __name__ == "__main__":
    _run_helper()
