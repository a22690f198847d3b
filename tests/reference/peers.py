"""What one group of peers agrees on, night by night, and the rows that its devices get."""

from collections import Counter, defaultdict
from decimal import Decimal
from statistics import median
from typing import NamedTuple

from tests.reference import are_alike, row_of, waive
from tests.reference.meanings import Exact
from tests.reference.paths import demanded_paths
from tests.reference.rules import (
    as_number,
    as_read,
    best_first,
    is_ignored,
    is_listed,
    normal,
    respelled,
    with_places,
)
from tests.reference.shapes import keys_in, reshaped
from tests.reference.values import ABSENT, text_of, type_of
from tests.reference.verdicts import judge

SOME_CONTENT = {dict: {"some": "content"}, list: ["some content"]}


class Agreed(NamedTuple):
    kind: str
    agreeing: int | None = None
    target: object = None
    distinct_values: int = 0
    held_since: int | None = None
    has_moved: bool = False

    def is_met_by(self, value, path, rules):
        if self.kind == "present":
            return value is not ABSENT
        return are_alike(self.value, value, path, rules)

    def held(self, day):
        return self._replace(held_since=self.held_since or day, has_moved=False)

    @property
    def value(self):
        return ABSENT if self.kind == "absent" else self.target


class Group:
    """Remembers its targets, and the values that were in dispute at each path."""

    def __init__(self, share):
        self.share, self.targets, self.disputed = share, None, {}

    def night(self, day, documents, rules):
        """Returns the rows of each device, or None if the group is untargeted."""
        values = {doc_id: values_of(one, rules) for doc_id, one in documents.items()}
        voters = [values[doc_id] for doc_id in without_stubs(documents)]
        if len(voters) < 2:
            for path, one in (self.targets or {}).items():
                self.targets[path] = one if one.kind == "absent" else one.held(day)
            return None
        share = self.share if len(documents) >= 5 else 1
        is_first, earlier = self.targets is None, self.targets
        self.targets = agreements(voters, share, rules)
        if not is_first:
            self.targets, outvoted = self.decided(day, earlier, voters, share, rules)
            rows = self.rows(values, rules)
            for path, vote in outvoted.items():
                waived = [one for one in rows if is_waived_for_good(rows[one].get(path), rules)]
                at_the_vote = [
                    vote.is_met_by(values[one].get(path, ABSENT), path, rules) for one in waived
                ]
                if sum(at_the_vote) >= share * len(voters):
                    self.targets[path] = vote
        has_a_value = any(one.kind == "value" for one in self.targets.values())
        if not has_a_value or (is_first and len(documents) < 5):
            return None
        rows = self.rows(values, rules)
        for doc_id, own in rows.items():
            self.disputed[doc_id] = {
                path: (values[doc_id].get(path, ABSENT), row["deviates"])
                for path, row in own.items()
                if row["deviates"] or row["waiver"]
            }
        return rows

    def decided(self, day, earlier, voters, share, rules):
        """Returns tonight's targets, and the votes that a held target has overruled."""
        targets, outvoted, votes = {}, {}, agreements(voters, share, rules)
        had = sum(one.kind in ("value", "present") for one in earlier.values())
        lost = had - sum(one.kind != "absent" and one.distinct_values > 0 for one in votes.values())
        has_collapsed = lost > had / 2 and lost >= 5
        for path in dict.fromkeys([*votes, *earlier]):
            vote, was = agreement(path, voters, share, rules), earlier.get(path, Agreed("absent"))
            disputed = [
                own[path][0]
                for own in self.disputed.values()
                if path in own and (own[path][1] or was.held_since)
            ]
            asks_for_more = was.kind == "present" and vote.kind not in ("absent", "nothing")
            if was.kind == "nothing" or asks_for_more:
                targets[path] = vote
            elif vote.kind == "nothing" or (vote.kind == "present" and was.kind != "absent"):
                targets[path] = was.held(day)
            elif was.kind != "present" and vote.is_met_by(was.value, path, rules):
                targets[path] = vote
            elif has_collapsed or any(vote.is_met_by(value, path, rules) for value in disputed):
                targets[path], outvoted[path] = was.held(day), vote
            else:
                targets[path] = vote._replace(has_moved="container" not in (vote.kind, was.kind))
        return targets, outvoted

    def rows(self, values, rules):
        rows = {doc_id: rows_of(one, self.targets, rules) for doc_id, one in values.items()}
        for doc_id, own in rows.items():
            for path, row in own.items():
                value = values[doc_id].get(path, ABSENT)
                waive(row, path, path, value, (doc_id, {}), with_places(as_read(rules), ""))
        return rows


def is_waived_for_good(row, rules):
    waivers = with_places(rules, "")["waivers"]
    lasting = [waiver["place"] for waiver in waivers if "until" not in waiver]
    return row and row.get("waiver_place") in lasting


def count_leaves(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(map(count_leaves, inner)) or 1


def without_stubs(documents):
    leaves = {doc_id: count_leaves(one) for doc_id, one in documents.items()}
    fewest = median(leaves.values()) / 2 if len(leaves) > 2 else 0
    return [doc_id for doc_id, count in leaves.items() if count >= fewest]


def values_of(document, rules):
    rules = rules | {"keys": keys_in(rules)}
    return reshaped(({}, document), rules, rules)[1]


def number_in(leaf, path, rules):
    (leaf,) = respelled([leaf], path, rules)
    return as_number(leaf, path, rules)


def meaning(leaf, path, rules):
    (leaf,) = respelled([leaf], path, rules)
    if isinstance(leaf, Exact):
        return "exactly", leaf
    if is_listed("empty_equals_absent", path, rules) and leaf in (None, "", [], {}):
        return "empty"
    if number := as_number(leaf, path, rules):
        return "NaN" if number == "NaN" else Decimal(number)
    return type_of(leaf), normal(leaf, path, rules) if type(leaf) is str else text_of(leaf)


def commonest(leaves):
    spellings = Counter((text_of(leaf), type_of(leaf)) for leaf in leaves)
    best = min(spellings, key=lambda one: (-spellings[one], one[0].encode(), one[1]))
    return next(leaf for leaf in leaves if (text_of(leaf), type_of(leaf)) == best)


def agreement(path, devices, share, rules):
    """`devices` have their values by path."""
    most, found = share * len(devices), [one[path] for one in devices if path in one]
    leaves, alike = [one for one in found if text_of(one) is not None], defaultdict(list)
    for leaf in leaves:
        alike[meaning(leaf, path, rules)].append(leaf)
    numbers = sorted(key for key in alike if isinstance(key, Decimal) for _ in alike[key])
    lines = [("absent", len(devices) - len(found), None)]
    lines += [("value", len(same), commonest(same)) for same in alike.values()]
    if numbers:
        middle = commonest(alike[numbers[(len(numbers) - 1) // 2]])
        entries = best_first(rules.get("tolerances", []), path)
        near = [
            judge(number_in(middle, path, rules), number, path, entries, rules)[0]
            for leaf in leaves
            if (number := number_in(leaf, path, rules))
        ]
        lines.append(("value", sum(near), middle))
    for type_, content in SOME_CONTENT.items():
        lines.append(("container", sum(isinstance(one, type_) for one in found), content))
    lines.append(("present", len(leaves), None))
    first = next((line for line in lines if line[1] >= most), ("nothing", None, None))
    return Agreed(*first, distinct_values=len(alike))


def agreements(devices, share, rules):
    paths = {}
    for path in (path for device in devices for path in device):
        paths[path] = paths.get(path, path).marked(path, path.names, path.folded, path.others)
    return {path: agreement(path, devices, share, rules) for path in paths.values()}


def peer_paths(agreed, rules):
    """Returns `agreed`, `target_value`, `agreeing` and `distinct_values` by path."""
    return {
        path: (one.kind, text_of(one.target) if one.kind == "value" else None, one.agreeing, one[3])
        for path, one in agreed.items()
        if one.distinct_values and not is_ignored(path, as_read(rules))
    }


def rows_of(observed, agreed, rules):
    """`observed` has one device's values by path."""
    rules = as_read(rules)
    target = {
        path: one.target for path, one in agreed.items() if one.kind in ("value", "container")
    }
    unsettled = {path for path, one in agreed.items() if one.kind in ("present", "nothing")}
    rows = {}
    for path in dict.fromkeys(
        [*agreed, *observed, *demanded_paths(rules | {"keys": keys_in(rules)}, (observed,))]
    ):
        row = row_of(
            path,
            dict.fromkeys(unsettled) | target if path not in unsettled else target,
            observed,
            rules,
        )
        if path in unsettled and not (row and row["expected"]):
            is_lacking = agreed[path].kind == "present" and path not in observed
            row = lacking(path, rules) if is_lacking else None
        if row and not is_ignored(path, rules):
            rows[path] = row | {"target_source": None if row["target_value"] is None else "peers"}
    return rows


def lacking(path, rules):
    """As if the target had some leaf there, which gives no bound and is not shown."""
    row = row_of(path, {path: True}, {}, rules | {"defaults": []})
    return row | {"target_type": None, "target_value": None}
