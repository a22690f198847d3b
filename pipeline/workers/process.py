"""A helper process that runs tasks sent through a pipe.

The standard pools import the caller's main script again, cannot give a child its own
environment, and leave their children behind after `kill -9`. A helper ends when its pipe does.
"""

import atexit
import gc
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

from pipeline.base.errors import TransientError

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def collect_garbage_seldom() -> None:
    """Imports and rows make many objects and hardly any cycles, and none matter at exit."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def become_a_worker(polars_threads: int = 1) -> None:
    """For a process of our own, before it imports the engine."""
    # With one process a core, more threads would only get in each other's way.
    os.environ.update(_ONE_THREAD, POLARS_MAX_THREADS=str(polars_threads))
    # Arrow's own allocator keeps clearing fresh pages, where the system's reuses NumPy's.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # glibc gives large blocks back to the system at once, and each batch would fault them in
    # again, until it has seen a larger one freed.
    bytes(31 << 20)


class Call(NamedTuple):
    future: Future[Any]
    function: Callable[[Any], Any]
    task: Any


class Helper:
    """Takes calls from a queue that it shares with others, once it has started up."""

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
        threading.Thread(
            target=self._feed, args=(self._process.stdin, self._process.stdout), daemon=True
        ).start()

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._calls.put(None)

    def _feed(self, requests: IO[bytes], replies: IO[bytes]) -> None:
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
                except Exception as unsendable:
                    error = unsendable
                if error is None:
                    call.future.set_result(result)
                else:
                    call.future.set_exception(error)


def _serve() -> None:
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
    # Calls go to whoever is ready, so the slow imports come before the word that we are.
    for module in ("pipeline.read.intake", "pipeline.job.shard"):
        import_module(module)

    replies.write(b"+")
    while True:
        replies.flush()
        function, task = requests.get()
        try:
            result, error = function(task), None
        except Exception as failure:
            failure.add_note(traceback.format_exc())
            result, error = None, failure
        pickle.dump((result, error), replies)


if __name__ == "__main__":
    _serve()
