"""Compares requests in helper processes, where what a stranger sends can be held to limits.

A record's own limits do not bound its cost: `^\\w{100}` takes 18 MB to compile, and a request may
bring 600 such patterns. A thread could not be stopped, nor made to give its memory back.
"""

import asyncio
import resource
import signal
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import NamedTuple, Self

from pipeline.base.errors import RecordError, TransientError, TwindiffError, where_it_arose
from pipeline.base.json_text import to_json
from pipeline.base.report_format import today
from pipeline.job.diff import diff_request
from pipeline.read.layout import Layout
from pipeline.rules.files import rulebook_of
from pipeline.workers.process import Call, Helper

CPU_SECONDS = 5
"""Several times what 2,000 leaves under 600 ordinary patterns take."""
_MOST_GROWTH = 2
"""A process is replaced once it has needed so many times the memory that it started with."""
_NOTHING_TO_COMPARE = b'{"target": {}, "observed": {}}'


class Settings(NamedTuple):
    rules: str
    """As `rules_to_json` gives them."""
    layout: Layout


class Comparers:
    """Each process takes one request at a time. The others wait, in the order of their arrival."""

    def __init__(self, settings: Settings, count: int) -> None:
        self._settings, self._count = settings, count
        self._queues: dict[Helper, SimpleQueue[Call | None]] = {}
        self._idle: asyncio.LifoQueue[Helper] = asyncio.LifoQueue()
        """The one that worked last is the quickest, as the processor's caches still hold it."""

    async def __aenter__(self) -> Self:
        for _ in range(self._count):
            self._idle.put_nowait(self._started())
        # The first request to a process waits for its imports, which no caller should have to.
        warming = (self.answer(_NOTHING_TO_COMPARE) for _ in range(self._count))
        await asyncio.gather(*warming, return_exceptions=True)
        return self

    async def __aexit__(self, *_: object) -> None:
        for helper in self._queues:
            helper.stop()

    async def answer(self, request: bytes) -> str:
        """Returns JSON. Raises `RecordError` for a bad request, and `TransientError` for a loss."""
        helper, has_grown = await self._idle.get(), False
        try:
            reply: Future[tuple[str | TwindiffError | RecordError, bool]] = Future()
            self._queues[helper].put(Call(reply, _answer, (request, self._settings)))
            answer, has_grown = await asyncio.wrap_future(reply)
        except TransientError:
            if helper.exit_code != -signal.SIGPROF:
                raise
            cause = f"the request takes over {CPU_SECONDS} s to compare; use simpler patterns"
            answer = RecordError("too_large", cause)
        finally:
            if has_grown or helper.exit_code is not None:
                helper.stop()
                del self._queues[helper]
                helper = self._started()
            self._idle.put_nowait(helper)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _started(self) -> Helper:
        calls: SimpleQueue[Call | None] = SimpleQueue()
        self._queues[helper := Helper(calls)] = calls
        return helper


def _answer(task: tuple[bytes, Settings]) -> tuple[str | TwindiffError | RecordError, bool]:
    """Runs in a helper. Also returns whether that has outgrown its memory."""
    request, settings = task
    # A service manager signals every process at once, and the server still needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    book, memory = rulebook_of(settings.rules), _first_peak()
    # SIGPROF has no handler, so it ends the process, also in the midst of native code.
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    answer: str | TwindiffError | RecordError
    try:
        answer = to_json(diff_request(request, book, settings.layout, today()))
    except RecordError as fault:
        answer = fault.bare()
    except Exception as error:
        answer = TwindiffError(where_it_arose(error))
    signal.setitimer(signal.ITIMER_PROF, 0)
    return answer, _peak() > _MOST_GROWTH * memory


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


_first_peak = cache(_peak)
