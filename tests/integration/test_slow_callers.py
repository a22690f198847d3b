"""The endpoint's real time limits, which take most of a minute to run out."""

from pipeline.serve.app import MAX_BYTES_HELD, SECONDS_FOR_A_BODY
from pipeline.serve.schemas import EXAMPLE
from pipeline.serve.server import SECONDS_TO_READ
from tests.serve.slow_callers import KINDS, besiege
from tests.serve.support import endpoint, with_long_rows


def test_callers_who_send_slowly_or_never_read_are_dropped():
    with endpoint() as server:
        outcome = besiege(server, list(KINDS))
        assert outcome.seconds.keys() == KINDS.keys()
        assert outcome.seconds["drips the end of 4 MiB"] >= SECONDS_FOR_A_BODY
        assert outcome.seconds["never reads 7 MiB"] >= SECONDS_TO_READ
        assert outcome.mib_at_most - outcome.mib_before < 3 * MAX_BYTES_HELD >> 20
        for request in (EXAMPLE, with_long_rows(2600)):
            assert server.post(request).status_code == 200
        assert server.log == f"Serving {server.url} for free\n"
