import pytest

from tests.support import write_lines


@pytest.fixture
def night(run):
    """Runs devices against the peers of their model."""

    def run_peers(records, **settings):
        usual = {"observed_at": "/state", "labels": {"model": "/model"}, "peers_by": "model"}
        return run(**usual | {"observed": write_lines("export.jsonl", records)} | settings)

    return run_peers
