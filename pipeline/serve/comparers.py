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
from pipeline.rules.book import rulebook_of
from pipeline.support.errors import RecordError, TwindiffError, where_it_arose
from pipeline.support.formatting import visible
from pipeline.support.workers import Call, Helper
from pipeline.syntax import patterns, regexes
from pipeline.syntax.json_text import to_json

CPU_SECONDS = 5
"""2,000 leaves under 600 patterns take 0.1 s, or up to 2 s if all are regular expressions."""
_TOO_COSTLY = RecordError(
    "too_large", f"the request takes over {CPU_SECONDS} s to compare; use simpler patterns"
)
MAX_ANSWER_BYTES = 8 << 20
"""Each row repeats the id and its whole path, so a request of 30 kB could ask for more."""
_TOO_LONG = RecordError(
    "too_large",
    f"the answer would be over {MAX_ANSWER_BYTES >> 20} MiB; shorten the id or the keys, or compare"
    " the documents in parts",
)
_MOST_GROWTH = 2
"""A process is replaced once it has needed so many times the memory that it started with."""
_NOTHING_TO_COMPARE = b'{"target": {}, "observed": {}}'

_log = logging.getLogger(__name__)


class Settings(NamedTuple):
    rules: bytes
    """As `pack_rules` gives them."""
    layout: Layout


class _Process(NamedTuple):
    number: int
    helper: Helper
    calls: SimpleQueue[Call | None]


class _Reply(NamedTuple):
    outcome: bytes | Exception
    about_the_rules: Sequence[str] = ()
    has_grown: bool = False


class Comparers:
    """Each process takes one request at a time. The others wait, in the order of their arrival."""

    def __init__(self, settings: Settings, count: int) -> None:
        self._settings, self._count = settings, count
        self._numbers = itertools.count()
        self._idle: asyncio.PriorityQueue[_Process] = asyncio.PriorityQueue()
        """The oldest goes first: it is warm, while a new one may still be at its imports."""
        self._logged: set[str] = set()
        """It stays small, as `diff_request` has only a few warnings for each entry of the rules."""

    async def __aenter__(self) -> Self:
        for _ in range(self._count):
            self._idle.put_nowait(self._started())
        await asyncio.gather(*(self._reply(_NOTHING_TO_COMPARE) for _ in range(self._count)))
        return self

    async def __aexit__(self, *_: object) -> None:
        while not self._idle.empty():
            self._idle.get_nowait().helper.stop()

    async def answer(self, request: bytes) -> bytes:
        """Returns JSON. Raises `RecordError` for a bad request, and `TransientError` for a loss."""
        outcome, about_the_rules, _ = await self._reply(request)
        for warning in about_the_rules:
            if warning not in self._logged:
                self._logged.add(warning)
                _log.warning("in a request, %s", visible(warning))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _reply(self, request: bytes) -> _Reply:
        process = await self._idle.get()
        future: Future[_Reply] = Future()
        process.calls.put(Call(future, _compared, (request, self._settings)))
        try:
            reply = await asyncio.wrap_future(future)
        except Exception as loss:
            reply = _Reply(
                _TOO_COSTLY.bare() if process.helper.exit_code == -signal.SIGPROF else loss
            )
        if reply.has_grown or process.helper.exit_code is not None:
            process.helper.stop()
            process = self._started()
        self._idle.put_nowait(process)
        return reply

    def _started(self) -> _Process:
        calls: SimpleQueue[Call | None] = SimpleQueue()
        return _Process(next(self._numbers), Helper(calls), calls)


def _compared(task: tuple[bytes, Settings]) -> _Reply:
    """Runs in a helper."""
    request, settings = task
    # A service manager signals every process at once, and the server still needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    book, memory = rulebook_of(settings.rules), _first_peak()
    # SIGPROF has no handler, so it ends the process, also in the midst of native code.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        answer, about_the_rules = diff_request(request, book, settings.layout, today())
        text = to_json(answer).encode()
        reply = _Reply(text if len(text) <= MAX_ANSWER_BYTES else _TOO_LONG, about_the_rules)
    except RecordError as fault:
        reply = _Reply(fault.bare())
    except Exception as error:
        reply = _Reply(TwindiffError(where_it_arose(error)))
    signal.setitimer(signal.ITIMER_PROF, 0)
    _forget_the_request()
    return reply._replace(has_grown=_peak() > _MOST_GROWTH * memory)


def _forget_the_request() -> None:
    """A run keeps what it has worked out for a pattern. Here the next caller brings others."""
    regexes.matcher.cache_clear()
    patterns.specificity.cache_clear()
    gc.collect(generation=0)


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


_first_peak = cache(_peak)
