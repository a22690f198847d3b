"""Real servers, all on loopback."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import fsspec
import pytest

from tests.support import ROOT, fleet, is_listening, wait_until, write_lines

KEY, SECRET = "dummy-key", "dummy-secret"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


@contextmanager
def serving(command, folder):
    with (folder / "server.log").open("a") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """One file that takes some seconds, with an id whose two records lie far apart."""
    records = fleet(30_000, observed=2, leaves=100)
    return write_lines(
        tmp_path_factory.mktemp("large") / "large.jsonl", [*records, "{", records[0]]
    )


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """SeaweedFS. The environment points every client at it, and at nothing else."""
    folder = tmp_path_factory.mktemp("s3")
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    names = [
        f"-{one}.port{kind}"
        for one in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    command = [
        *(ROOT / "build/seaweedfs/bin/weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *(f"-dir={folder}", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"),
        *(
            "-volume.max=100",
            "-volume.minFreeSpace=0",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
        ),
        *(f"{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    with serving(command, folder), pytest.MonkeyPatch.context() as patch:
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        wait_until(lambda: is_listening(ports[0]))
        files = fsspec.filesystem("s3", use_listings_cache=False)
        files.mkdir("fleet")
        yield files


@pytest.fixture
def cluster(tmp_path):
    """A Dask scheduler's address, and its two worker processes."""
    from distributed import Client

    (port,) = free_ports(1)
    address = f"tcp://127.0.0.1:{port}"
    dask = [sys.executable, "-m", "dask"]
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [*dask, "worker", address, "--nthreads", "1", "--no-nanny", *quiet]
    elsewhere = tmp_path / "workers"
    elsewhere.mkdir()
    with (
        serving([*dask, "scheduler", "--port", port, *quiet], elsewhere),
        serving(worker, elsewhere) as first,
        serving(worker, elsewhere) as second,
    ):
        with Client(address, timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, [first, second]
