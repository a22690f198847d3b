"""Two feeds against a plain model: order, duplicates, rejects, latest, stale, golden, silence."""

import random
from collections import Counter

import pytest

import pipeline
from tests.support import write_lines

IDS = "abcdefghij"


def some_feed(rng, ids, **members):
    """Each record's value is its own line number, which tells in the report which one counted."""
    records = []
    for line in range(1, rng.randint(5, 18)):
        record = {"doc_id": rng.choice(ids), "doc": {"line": line} if rng.random() > 0.15 else 0}
        record |= {name: rng.choice(choices) for name, choices in members.items()}
        records.append(record if rng.random() > 0.05 else "{")
    return records


def settle(records, is_latest_by=False, not_before=None):
    """Returns each line's outcome, None if it counts, and the line that heads each id."""

    def rank(line):
        at = records[line - 1].get("at") if is_latest_by else None
        return -1 if at is None else at

    outcomes, heads = {}, {}
    for line, record in enumerate(records, start=1):
        if record == "{":
            outcomes[line] = "invalid_json"
            continue
        rivals = [
            n
            for n, one in enumerate(records, 1)
            if one != "{" and one["doc_id"] == record["doc_id"]
        ]
        head = heads[record["doc_id"]] = max(rivals, key=lambda n: (rank(n), -n))
        if not record["doc"]:
            outcomes[line] = "invalid_record"
        elif rank(line) < rank(head):
            outcomes[line] = "superseded"
        elif sum(rank(n) == rank(head) for n in rivals) > 1:
            outcomes[line] = "duplicate_id"
        else:
            outcomes[line] = "stale" if not_before and rank(line) < not_before else None
    return outcomes, heads


def model(targets, observed, is_golden, is_latest_by, not_before):
    """Returns the documents, as (id, presence, target line, observed line), and every outcome."""
    of_target, target_head = settle(targets)
    of_observed, observed_head = settle(observed, is_latest_by, not_before)
    good_targets = {name: line for name, line in target_head.items() if of_target[line] is None}
    documents = []
    for name, line in observed_head.items():
        if of_observed[line] is not None:
            continue
        wanted = observed[line - 1]["model"] if is_golden else name
        if wanted in good_targets:
            of_observed[line] = of_target[good_targets[wanted]] = "compared"
            documents.append((name, "compared", good_targets[wanted], line))
        elif is_golden:
            of_observed[line] = "unknown_target"
        elif wanted in target_head:
            of_observed[line] = "other_side_rejected"
        else:
            of_observed[line] = "compared"
            documents.append((name, "untargeted", None, line))
    for name, line in good_targets.items():
        if of_target[line] == "compared":
            continue
        if is_golden:
            of_target[line] = "unused"
        elif name in observed_head:
            of_target[line] = "other_side_rejected"
        else:
            of_target[line] = "compared"
            documents.append((name, "silent", line, None))
    return sorted(documents), {"target": of_target, "observed": of_observed}


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.sample(8)
def test_feeds(run, seed):
    rng = random.Random(seed)
    is_golden, is_latest_by = seed % 3 == 0, seed % 4 > 0
    not_before = 2 if seed % 4 == 3 else None
    targets = some_feed(rng, IDS[:8])
    observed = some_feed(rng, IDS[2:], at=[None, 1, 2, 3], model=[*IDS[:4], None])
    documents, outcomes = model(targets, observed, is_golden, is_latest_by, not_before)
    settings = {
        "target": write_lines("target", targets),
        "observed": write_lines("observed", observed),
        "target_at": "/doc",
        "observed_at": "/doc",
        "target_key": "/model" if is_golden else None,
        "latest_by": "/at" if is_latest_by else None,
        "not_before": not_before and str(not_before),
    }
    if all(presence == "untargeted" for _, presence, _, _ in documents):
        with pytest.raises(pipeline.UsageError, match="nothing was compared"):
            run(**settings)
        return

    report = run(**settings)
    presence = dict(report.rows("documents", "doc_id, presence"))
    leaves = report.rows("leaves", "doc_id, target_value::INT, observed_value::INT")
    assert [(name, presence.pop(name), *both) for name, *both in leaves] == documents
    assert presence == {}
    assert report.counts["silent"] == sum(one[1] == "silent" for one in documents)
    for feed, of_line in outcomes.items():
        account = report.manifest["feeds"][feed]
        rejects = [(line, outcome) for line, outcome in of_line.items() if outcome not in account]
        assert report.rows("rejects", "record, reason", f"source = '{feed}'") == rejects
        counts = Counter(one if one in account else "rejects" for one in of_line.values())
        assert +Counter(account) == counts + Counter(records=len(of_line))
