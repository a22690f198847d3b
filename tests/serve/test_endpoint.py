"""The free endpoint, on a real server."""

import gzip
import json
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import jsonschema
import psutil
import pytest

from pipeline.serve.app import MAX_BODY_BYTES, MAX_BYTES_HELD, MAX_IN_FLIGHT
from pipeline.serve.comparers import MAX_ANSWER_BYTES
from pipeline.serve.schemas import EXAMPLE, ROUTE
from pipeline.serve.server import MAX_CONNECTIONS
from tests.docs.test_manual import blocks
from tests.engine.test_cases import CASES, POLICIES
from tests.serve.support import endpoint, with_long_rows
from tests.support import SAMPLES, is_listening, pair, wait_until, write

BODY = json.dumps(EXAMPLE).encode()
SECRET = "S3CR3T"
RULES_OF_CASES = {json.loads(case["record"])["doc_id"]: case["rules"] for case in POLICIES}
RULES = {
    "overrides": [
        *({"when": {"case": name}} | rules for name, rules in RULES_OF_CASES.items()),
        {"when": {"site": "Oslo"}, "secret_fields": ["/psk"]},
    ],
    "minor_fields": ["/nowhere"],
}
"""One server does for all the worked examples, as each has its rules in an override."""


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    rules = write(tmp_path_factory.mktemp("serve") / "rules.json", json.dumps(RULES))
    return "--rules", rules, "--label", "case=/doc_id", "--label", "site=/site"


@pytest.fixture(scope="module")
def server(flags):
    with endpoint(*flags) as server:
        yield server
        first, *others = server.log.splitlines()
        assert first == f"Serving {server.url} for free"
        assert [line for line in others if " WARNING in a request, " not in line] == []


def reason_of(response):
    return response.status_code, response.json()["error"]["reason"]


def status_on(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def with_costly_patterns(count):
    """Each takes some megabytes, and a tenth of a second, to compile."""
    patterns = [rf"^\w{{100}}{number}" for number in range(count)]
    tolerances = [{"field": f"{pattern}x"} for pattern in patterns]
    return pair("costly", {"a": 1}, {"a": 1}, ignore_fields=patterns, tolerances=tolerances)


def test_the_example(server):
    answer = server.post(EXAMPLE).json()
    deviations = [leaf["path"] for leaf in answer["leaves"] if leaf["deviates"]]
    assert deviations == ["/firmware", "/site/radius_km"]
    assert answer["conforms"] is False


def test_warnings_about_the_rules_go_to_the_log_once_with_nothing_of_a_request(cli):
    rules = {
        "minor_fields": ["/nowhere", "/mode"],
        "arrays": [{"field": "/ports", "key": "name"}],
        "tolerances": [{"field": "/v/*", "tolerance_abs": 1}],
        "waivers": [{"fields": ["/v"], "until": "2020-01-01", "reason": "old\npumps"}],
    }
    flags = "--rules", write("rules.json", json.dumps(rules))
    with endpoint(*flags) as server:
        assert "WARNING" not in server.log
        for number, other in enumerate([None, [], False] * 2):
            side = {"MODE": 1, "ports": [{f"{SECRET}\x1b{number}": 1}], "v": ["x", other]}
            assert server.post(pair("a", side, side)).json()["warnings"] == []
        log = server.log
    for warning in ("/nowhere of", "no element of /ports", "/v/* never", r"(old\npumps) ended"):
        assert log.count(warning) == 1
    assert [text for text in (SECRET, "MODE", "\x1b") if text in log] == []
    printed = cli("diff", write("request.json", json.dumps(pair("a", side, side))), *flags)
    assert "did you mean /MODE?" in printed.err


def test_the_first_call_in_the_manual(server):
    (command,) = (block for block in blocks("endpoint.md", "sh") if "--json '" in block)
    (shown,) = map(json.loads, blocks("endpoint.md", "json"))
    answer = server.post(shlex.split(command)[-1]).json()
    leaves = [{name: leaf[name] for name in shown["leaves"][0]} for leaf in answer["leaves"]]
    assert answer | {"leaves": leaves} == shown


def test_every_worked_example_gets_the_answer_of_diff(server, flags, cli):
    for case in (*CASES, *POLICIES):
        printed = cli("diff", write("request.json", case["record"]), *flags, "--json")
        answer = server.post(case["record"]).json()
        assert answer == printed.json | {"warnings": []}


def test_numbers_are_not_rounded_on_the_way(server):
    request = '{"target": {"n": 9007199254740993.10}, "observed": {"n": 9007199254740993.11}}'
    (leaf,) = server.post(request).json()["leaves"]
    assert leaf["target_value"] == "9007199254740993.10"
    assert leaf["status"] == "out_of_tolerance"


def test_a_body_as_editors_save_it_needs_no_content_type(server):
    saved = b"\xef\xbb\xbf" + json.dumps(EXAMPLE, indent=2).replace("\n", "\r\n").encode()
    assert server.post(saved).json() == server.post(EXAMPLE).json()


def test_secrets_are_masked_and_control_characters_escaped(server):
    request = pair("a", {"psk": SECRET, "k": "\x9b"}, {"psk": f"{SECRET}!"}, site="Oslo")
    response = server.post(request)
    assert [leaf["target_value"] for leaf in response.json()["leaves"]] == ["\x9b", "***"]
    assert SECRET not in response.text
    assert "\x9b" not in response.text


BAD_REQUESTS = {
    "empty": (b"", "invalid_json"),
    "cut short": (f'{{"target": {{"a": "{SECRET}', "invalid_json"),
    "Latin-1": (f'{{"target": {{"a": "{SECRET}é"}}}}'.encode("latin-1"), "invalid_json"),
    "UTF-16": (BODY.decode().encode("utf-16"), "invalid_json"),
    "gzip": (gzip.compress(BODY), "invalid_json"),
    "a list": ([SECRET], "invalid_record"),
    "one side": ({"target": {"a": SECRET}}, "invalid_record"),
    "a scalar side": ({"target": SECRET, "observed": {}}, "invalid_json"),
    "unknown field": (EXAMPLE | {"tolerance": SECRET}, "invalid_record"),
    "many unknown": (EXAMPLE | {f"{n}" * 200: 1 for n in range(2000)}, "invalid_record"),
    "a file's option": (EXAMPLE | {"waivers": [SECRET]}, "invalid_rules"),
    "bad option": (EXAMPLE | {"default_tolerance_ratio": SECRET}, "invalid_rules"),
    "bad regex": (EXAMPLE | {"ignore_fields": [f"^({SECRET}"]}, "invalid_rules"),
    "201 entries": (EXAMPLE | {"ignore_fields": ["/a"] * 201}, "invalid_rules"),
    "long pattern": (EXAMPLE | {"ignore_fields": ["/" + SECRET * 67]}, "invalid_rules"),
    "more max_fields": (EXAMPLE | {"max_fields": 2001}, "invalid_rules"),
    "2,001 leaves": (pair("a", {"a": [SECRET] * 2001}, {}), "too_many_fields"),
    "deep": ('{"observed": {}, "target": ' + '{"a":' * 10**5 + "1" + "}" * 100_001, "too_large"),
    "beyond a double": ('{"target": {"a": 1e999}, "observed": {"a": 1}}', "too_large"),
}


@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_what_diff_refuses_gets_400_with_no_value(server, flags, cli, name):
    request, reason = BAD_REQUESTS[name]
    response = server.post(request)
    assert reason_of(response) == (400, reason)
    assert SECRET not in response.text
    assert len(response.text) < 5000
    refused = cli("diff", write("request.json", response.request.content), *flags)
    assert refused.err.startswith(f"error: request.json: {reason}: ")


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ({"ignore_fields": ["firmware"]}, "; write /firmware"),
        ({"tolerances": [{"field": "pump.pressure_bar", "unit": "bar"}]}, "/pump/pressure_bar"),
    ],
)
def test_a_bare_name_is_told_how_to_be_a_pattern(server, option, advice):
    response = server.post(EXAMPLE | option)
    assert reason_of(response) == (400, "invalid_rules")
    assert response.json()["error"]["message"].endswith(advice)


def test_an_answer_has_a_limit(server):
    assert 0.9 < len(server.post(with_long_rows(2600)).content) / MAX_ANSWER_BYTES <= 1
    refused = server.post(with_long_rows(3000))
    assert reason_of(refused) == (400, "too_large")
    assert "over 8 MiB" in refused.text


def test_answers_that_are_not_read_leave_room_for_small_requests_only(server):
    large = json.dumps(with_long_rows(2600)).encode()
    with ExitStack() as stack:
        for _ in range(MAX_BYTES_HELD // MAX_ANSWER_BYTES):
            unread = stack.enter_context(server.begin(len(large), start=large))
            assert unread.recv(12) == b"HTTP/1.1 200"
        assert reason_of(server.post(large)) == (503, "busy")
        medium = json.dumps(with_long_rows(1)).encode()
        assert stack.enter_context(server.begin(len(medium), start=medium)).recv(1)
        assert reason_of(server.post(BODY.ljust(MAX_BODY_BYTES))) == (503, "busy")
        assert server.post(EXAMPLE).status_code == 200
    wait_until(lambda: server.post(large).status_code == 200)


def test_a_connection_too_many_is_closed(server):
    address = "127.0.0.1", server.client.base_url.port
    with ExitStack() as stack:
        *_, last = (
            stack.enter_context(socket.create_connection(address, 5))
            for _ in range(MAX_CONNECTIONS + 1)
        )
        assert last.recv(1) == b""
    wait_until(lambda: len(psutil.Process(server.process.pid).net_connections()) < 9)
    assert server.post(EXAMPLE).status_code == 200


def test_requests_that_are_sent_ahead_are_answered_but_do_not_pile_up(server):
    one = f"POST {ROUTE} HTTP/1.1\r\nHost: t\r\nContent-Length: {len(BODY)}\r\n\r\n".encode() + BODY
    last = one.replace(b"Host", b"Connection: close\r\nHost")
    with server.begin(len(BODY), start=BODY + one + last) as few, few.makefile("rb") as answers:
        assert answers.read().count(b"HTTP/1.1 200") == 3
    with server.begin(len(BODY), start=BODY) as many, pytest.raises(ConnectionError):
        many.sendall(one * 50_000)


def test_the_largest_body_is_answered_and_one_more_byte_is_not(server):
    assert server.post(BODY.ljust(MAX_BODY_BYTES)).status_code == 200
    assert reason_of(server.post(BODY.ljust(MAX_BODY_BYTES + 1))) == (413, "too_large")


def test_413_comes_before_the_body_has_ended(server):
    assert status_on(server.begin(10**12)) == 413
    chunk = b"%x\r\n%b\r\n" % (MAX_BODY_BYTES + 1, bytes(MAX_BODY_BYTES + 1))
    assert status_on(server.begin(None, start=chunk)) == 413


def test_413_reaches_a_client_that_sends_all_before_it_reads(server):
    with pytest.raises(urllib.error.HTTPError, match="413") as refused:
        urllib.request.urlopen(server.url, bytes(4 * MAX_BODY_BYTES))
    refused.value.close()


def test_a_full_server_says_so_and_is_healthy(server):
    with ExitStack() as stack:
        asking = {"Expect": "100-continue"}
        held = [stack.enter_context(server.begin(len(BODY), asking)) for _ in range(MAX_IN_FLIGHT)]
        # The server asks for a body once the request has its place.
        assert {one.recv(100) for one in held} == {b"HTTP/1.1 100 Continue\r\n\r\n"}
        assert server.client.get("/health").status_code == 200
        refused = server.post(EXAMPLE)
        assert reason_of(refused) == (503, "busy")
        assert refused.headers["Retry-After"] == "1"
        held[0].sendall(BODY)
        assert status_on(held[0]) == 200
    # The others have hung up, which gives their places back.
    wait_until(lambda: server.post(EXAMPLE).status_code == 200)


def test_answers_at_once_each_reach_their_own_caller(server):
    requests = [pair(f"d{n}", {"n": n}, {"n": 0}, ignore_fields=[f"/{n}"]) for n in range(40)]
    with ThreadPoolExecutor(20) as pool:
        answers = [response.json() for response in pool.map(server.post, requests)]
    assert [one["leaves"][0]["target_value"] for one in answers] == list(map(str, range(40)))


def test_a_costly_request_is_stopped_and_holds_up_no_other(server):
    with ThreadPoolExecutor() as pool:
        helpers = set(server.helpers)
        before = {one: one.cpu_times().user for one in helpers}
        slow = ["^(?i)" + r"\p{Any}" * 50 + str(number) for number in range(200)]
        costly = pool.submit(server.post, EXAMPLE | {"ignore_fields": slow})
        wait_until(lambda: any(one.cpu_times().user > before[one] + 1 for one in helpers))
        assert server.client.get("/health").json() == {"status": "ok"}
        assert server.post(EXAMPLE).status_code == 200
        assert not costly.done()
    assert reason_of(costly.result()) == (400, "too_large")
    assert len(set(server.helpers) - helpers) == 1
    assert server.post(EXAMPLE).status_code == 200


def test_patterns_that_are_too_large_together_are_refused(server):
    response = server.post(with_costly_patterns(200))
    assert (reason_of(response), "40 MiB" in response.text) == ((400, "too_large"), True)


def test_a_pair_with_nothing_to_judge_does_not_conform(server):
    answer = server.post({"target": {}, "observed": {"v": 1}, "allow_unexpected": True}).json()
    assert (answer["conforms"], answer["not_judged"]) == (
        False,
        "the target has no leaf left to judge",
    )


def test_a_process_that_has_grown_is_replaced(server):
    helpers = set(server.helpers)
    for round_ in range(10):
        request = json.dumps(with_costly_patterns(2)).replace("{100}", f"{{100}}{round_}-")
        assert server.post(request).status_code == 200
    assert set(server.helpers) - helpers
    assert len(server.helpers) == 2


def test_other_routes_and_methods(server):
    assert reason_of(server.client.post(f"{ROUTE}/", content=BODY)) == (404, "no_such_route")
    assert reason_of(server.client.get("/docs")) == (404, "no_such_route")
    response = server.client.get(f"{ROUTE}?psk={SECRET}")
    assert reason_of(response) == (405, "no_such_route")
    assert response.headers["Allow"] == "POST"


def test_the_schemas_fit_real_requests_and_answers(server):
    def schema_in(part):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator.check_schema(schema)
        return jsonschema.Draft202012Validator(schema)

    route = server.client.get("/openapi.json").json()["paths"][ROUTE]["post"]
    requests = schema_in(route["requestBody"])
    example = route["requestBody"]["content"]["application/json"]["example"]
    sample = json.loads((SAMPLES / "request.json").read_text()) | {"site": "Oslo", "doc_id": 7}
    for request in (example, sample):
        requests.validate(request)
        schema_in(route["responses"]["200"]).validate(server.post(request).json())
    for name in ("one side", "unknown field", "201 entries"):
        request, _ = BAD_REQUESTS[name]
        assert not requests.is_valid(request)
        schema_in(route["responses"]["400"]).validate(server.post(request).json())


def test_a_lost_process_is_503_once_and_sigterm_finishes_what_is_in_flight():
    with endpoint("--workers", 1) as server:
        server.helpers[0].kill()
        assert reason_of(server.post(EXAMPLE)) == (503, "unavailable")
        assert server.post(EXAMPLE).status_code == 200

        in_flight = server.begin(len(BODY), start=BODY[:10])
        assert server.client.get("/health").status_code == 200
        helpers = server.helpers
        for process in (server.process, *helpers):
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(server.client.base_url.port))
        for number in (signal.SIGINT, signal.SIGHUP):
            server.process.send_signal(number)
        in_flight.sendall(BODY[10:])
        assert status_on(in_flight) == 200
        assert server.process.wait(60) == 0
        assert not any(psutil.pid_exists(helper.pid) for helper in helpers)


def test_a_port_that_is_taken_and_bad_rules_are_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve", "--port", taken.getsockname()[1])
    assert outcome.code == 2
    assert "cannot listen on 127.0.0.1" in outcome.err
    assert "no such label" in cli("serve", "--rules", write("r.json", json.dumps(RULES))).err


def test_the_batch_job_imports_nothing_of_the_endpoint():
    command = ["-X", "importtime", "-m", "pipeline", "run", SAMPLES / "fleet.jsonl", "--out", "out"]
    log = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in log.stderr.splitlines()}
    assert "polars" in imported
    assert not imported & {"fastapi", "starlette", "uvicorn", "httpx", "x402", "pipeline.serve"}
