"""The real command as a server on loopback."""

import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from pipeline.serve.schemas import ROUTE
from tests.support import start, wait_until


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
