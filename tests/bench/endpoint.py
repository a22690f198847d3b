"""The endpoint's CPU time for one pair, and its memory under load."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from pipeline.serve.schemas import EXAMPLE
from tests.bench import inputs
from tests.bench.measure import resident
from tests.serve import slow_callers, support

RELEASE = "def4c54"
CALLS, CLIENTS, SECONDS = 100, 64, 60


def endpoint(rounds):
    with support.endpoint() as server:
        one_pair(server, 5 * rounds)
        under_load(server)
    under_siege()


def one_pair(server, rounds):
    """The server's time is that of all its processes. The first round only warms both up."""

    def of_the_library():
        print(CALLS, file=library.stdin, flush=True)
        return float(library.stdout.readline())

    def of_the_server():
        processes = [psutil.Process(server.process.pid), *server.helpers]
        before = sum(sum(one.cpu_times()[:2]) for one in processes)
        for _ in range(CALLS):
            server.post(EXAMPLE).raise_for_status()
        return sum(sum(one.cpu_times()[:2]) for one in processes) - before

    with subprocess.Popen(
        [sys.executable, "-P", inputs.HERE / "one_pair.py", json.dumps(EXAMPLE)],
        env=os.environ | {"PYTHONPATH": str(inputs.release(RELEASE))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as library:
        _, *timed = [(of_the_library(), of_the_server()) for _ in range(1 + rounds)]
    then, now = (1000 * statistics.median(one) / CALLS for one in zip(*timed, strict=True))
    print(f"\nCPU milliseconds for the example\n{f'compare_pairs at {RELEASE}':28}{then:6.1f}")
    print(f"{'a warm server':28}{now:6.1f}{now / then:7.2f}x", flush=True)


def under_load(server):
    numbers, is_over = itertools.count(), threading.Event()

    def client(_):
        requests = (with_new_rules(next(numbers)) for _ in iter(is_over.is_set, True))
        return Counter(server.post(request).status_code for request in requests)

    print(f"\n{CLIENTS} clients, with other rules in each request\n{'seconds':>8}{'MiB':>7}")
    with ThreadPoolExecutor(CLIENTS) as pool:
        counts = pool.map(client, range(CLIENTS))
        for seconds in range(10, SECONDS + 1, 10):
            time.sleep(10)
            print(f"{seconds:8}{resident(psutil.Process(server.process.pid)) >> 20:7}", flush=True)
        is_over.set()
        for status, count in sorted(sum(counts, Counter()).items()):
            print(f"{count:,} answers with the status {status}")


def under_siege():
    print(
        f"\n{f'{slow_callers.CALLERS} callers, of whom each':28}{'seconds':>8}  MiB of the server"
    )
    for kind in slow_callers.KINDS:
        with support.endpoint() as server:
            seconds, before, at_most = slow_callers.besiege(server, [kind])
            server.post(EXAMPLE).raise_for_status()
        print(f"{kind:28}{seconds[kind]:8.0f}  {before} to {at_most}", flush=True)


def with_new_rules(number):
    key = f"key-{number}"
    return {
        "target": EXAMPLE["target"] | {key: {"a": 1, "list": [{"id": key}]}},
        "observed": EXAMPLE["observed"] | {key: {"a": 2, "list": [{"id": key}]}},
        "tolerances": [{"field": f"/{key}/a", "tolerance_abs": number / 1000, "unit": key}],
        "ignore_fields": [f"^/{key}/b[0-9]+$", f"**/{key}/c"],
        "arrays": [{"field": f"/{key}/list", "key": "id"}],
    }
