"""The real command as a server on loopback, and a facilitator for it."""

import json
import os
import re
import socket
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import psutil

from pipeline.serve.schemas import ROUTE
from tests.support import start, wait_until

NETWORK, PAYEE = "eip155:8453", "0x" + "ab" * 20


def with_long_rows(key_length):
    """A request of 20 kB, whose answer has 2,000 rows of 1.4 kB and the key."""
    return {"doc_id": "d" * 1000, "target": {"k" * key_length: [1] * 1999}, "observed": {"v": 1}}


class Server:
    def __init__(self, process, log, client):
        self.process, self._log, self.client = process, log, client
        self.url = str(client.base_url.join(ROUTE))

    @property
    def log(self):
        return self._log.read_text()

    @property
    def helpers(self):
        return psutil.Process(self.process.pid).children()

    def post(self, request, headers=None):
        """Takes bytes or text as they are, and anything else as a value of JSON."""
        is_text = isinstance(request, bytes | str)
        body = {"content": request} if is_text else {"json": request}
        return self.client.post(ROUTE, headers=headers, **body)

    def begin(self, length, headers=None, start=b""):
        """Returns a socket that has sent a request's headers, and at most the start of its body."""
        size = {"Content-Length": length} if length else {"Transfer-Encoding": "chunked"}
        lines = (f"{name}: {value}\r\n" for name, value in (size | (headers or {})).items())
        connection = socket.create_connection(("127.0.0.1", self.client.base_url.port), 120)
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: test\r\n{''.join(lines)}\r\n"
        connection.sendall(head.encode() + start)
        return connection


@contextmanager
def endpoint(*flags, **environment):
    with tempfile.NamedTemporaryFile("a") as file:
        log = Path(file.name)
        options = {"stdout": file, "stderr": file, "env": os.environ | environment}
        with start("serve", "--port", 0, *flags, **options) as process:
            try:
                wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None)
                found = re.search(r"Serving (http://[^/]*)", log.read_text())
                assert found, log.read_text()
                limits = httpx.Limits(max_connections=None)
                with httpx.Client(base_url=found[1], timeout=120, limits=limits) as client:
                    yield Server(process, log, client)
            finally:
                process.kill()


class Facilitator:
    """Serves `supported`, `verify` and `settle`, each a function from JSON to JSON.

    A function in `instead` takes a step's place. It gets that step, to call or not, and returns a
    status and a body, or None to hang up.
    """

    def __init__(self, **steps):
        self.steps, self.instead, self.calls, self.headers = steps, {}, [], []
        self._port = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        facilitator = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                facilitator.headers.append(self.headers)
                if reply := facilitator.reply(self.path.strip("/"), json.loads(body or "{}")):
                    self.send_response(reply[0])
                    self.end_headers()
                    self.wfile.write(json.dumps(reply[1]).encode())

            do_GET = do_POST  # noqa: N815

        self._server = ThreadingHTTPServer(("127.0.0.1", self._port), Handler)
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        self.flags = ("--pay-to", PAYEE, "--facilitator", f"http://127.0.0.1:{self._port}")

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def reply(self, name, request):
        self.calls.append(name)
        instead = self.instead.get(name, lambda step: (200, step()))
        return instead(lambda: self.steps[name](request))

    def reset(self):
        self.instead.clear()
        self.calls.clear()
        self.headers.clear()
