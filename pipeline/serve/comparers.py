r"""Compares requests in helper processes, where what a stranger sends can be held to limits.

A record's own limits do not bound its cost: `^\w{100}` takes 18 MB to compile, and a request may
bring 600 such patterns. A thread could not be stopped, nor made to give its memory back.
"""

import asyncio
import gc
import itertools
import logging
import resource
import signal
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import NamedTuple, Self

from pipeline.job.diff import diff_request
from pipeline.read.layout import Layout
from pipeline.report.format import today
from pipeline.rules.files import unpack_rulebook
from pipeline.support.errors import RecordError, TwindiffError, locate_error
from pipeline.support.formatting import escape_controls
from pipeline.support.workers import Call, HelperProcess
from pipeline.syntax import patterns, regexes
from pipeline.syntax.json_text import to_json

_MAX_CPU_SECONDS = 5
"""2,000 leaves under 600 patterns take 0.1 s, or up to 2 s if all are regular expressions."""
_TOO_COSTLY = RecordError(
    "too_large", f"the request takes over {_MAX_CPU_SECONDS} s to compare; use simpler patterns"
)
MAX_ANSWER_BYTES = 8 << 20
"""Each row repeats the id and its whole path, so a request of 30 kB could ask for more."""
_ANSWER_TOO_LARGE = RecordError(
    "too_large",
    f"the answer would be over {MAX_ANSWER_BYTES >> 20} MiB; shorten the id or the keys, or compare"
    " the documents in parts",
)
_MAX_MEMORY_GROWTH = 2
"""A process is replaced once its peak memory is this many times what it started with."""
_WARM_UP_REQUEST = b'{"target": {}, "observed": {}}'

_log = logging.getLogger(__name__)


class ComparerSettings(NamedTuple):
    rules: bytes
    """The output of `pack_rules`."""
    layout: Layout


class _Process(NamedTuple):
    number: int
    helper: HelperProcess
    calls: SimpleQueue[Call | None]


class _Reply(NamedTuple):
    outcome: bytes | Exception
    rule_warnings: Sequence[str] = ()
    has_grown: bool = False


class ComparerPool:
    """Helper processes that each compare one request at a time. Other requests wait in order."""

    def __init__(self, settings: ComparerSettings, count: int) -> None:
        self._settings, self._count = settings, count
        self._numbers = itertools.count()
        self._idle: asyncio.PriorityQueue[_Process] = asyncio.PriorityQueue()
        """The oldest process is used first: it is warm, while a new one may still be importing."""
        self._logged_warnings: set[str] = set()
        """Stays small, as `diff_request` has only a few warnings for each entry of the rules."""

    async def __aenter__(self) -> Self:
        for _ in range(self._count):
            self._idle.put_nowait(self._start_process())
        await asyncio.gather(*(self._dispatch(_WARM_UP_REQUEST) for _ in range(self._count)))
        return self

    async def __aexit__(self, *_: object) -> None:
        while not self._idle.empty():
            self._idle.get_nowait().helper.stop()

    async def answer(self, request: bytes) -> bytes:
        """Returns JSON. A bad request raises `RecordError`, a lost process `TransientError`."""
        outcome, rule_warnings, _ = await self._dispatch(request)
        for warning in rule_warnings:
            if warning not in self._logged_warnings:
                self._logged_warnings.add(warning)
                _log.warning("in a request, %s", escape_controls(warning))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _dispatch(self, request: bytes) -> _Reply:
        process = await self._idle.get()
        future: Future[_Reply] = Future()
        process.calls.put(Call(future, _compare_request, (request, self._settings)))
        try:
            reply = await asyncio.wrap_future(future)
        except Exception as error:
            is_out_of_time = process.helper.exit_code == -signal.SIGPROF
            reply = _Reply(_TOO_COSTLY.without_traceback() if is_out_of_time else error)
        if reply.has_grown or process.helper.exit_code is not None:
            process.helper.stop()
            process = self._start_process()
        self._idle.put_nowait(process)
        return reply

    def _start_process(self) -> _Process:
        calls: SimpleQueue[Call | None] = SimpleQueue()
        return _Process(next(self._numbers), HelperProcess(calls), calls)


def _compare_request(task: tuple[bytes, ComparerSettings]) -> _Reply:
    """Compares one request within the limit on CPU time. Runs in a helper process."""
    request, settings = task
    # A service manager signals every process at once, and the server still needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    book, initial_memory = unpack_rulebook(settings.rules), _initial_peak_memory()
    # SIGPROF has no handler, so it ends the process, also in the midst of native code.
    signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
    try:
        answer, rule_warnings = diff_request(request, book, settings.layout, today())
        text = to_json(answer).encode()
        reply = _Reply(text if len(text) <= MAX_ANSWER_BYTES else _ANSWER_TOO_LARGE, rule_warnings)
    except RecordError as error:
        reply = _Reply(error.without_traceback())
    except Exception as error:
        reply = _Reply(TwindiffError(locate_error(error)))
    signal.setitimer(signal.ITIMER_PROF, 0)
    _clear_caches()
    return reply._replace(has_grown=_peak_memory() > _MAX_MEMORY_GROWTH * initial_memory)


def _clear_caches() -> None:
    """Frees what was cached for a request's patterns, as the next caller brings others."""
    regexes.matcher.cache_clear()
    patterns.specificity.cache_clear()
    gc.collect(generation=0)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


_initial_peak_memory = cache(_peak_memory)
