"""The history of a report in plain Python, one device and one date at a time."""

import json
from collections import defaultdict
from decimal import Decimal
from typing import NamedTuple


class Night(NamedTuple):
    """The rows that one run wrote."""

    rules_hash: str
    documents: list
    rejects: list
    leaves: list

    @classmethod
    def of(cls, report):
        def rows(table):
            return [row for (row,) in report.rows(table, "struct_pack(*COLUMNS(*))")]

        manifest = json.loads((report.folder / "manifest.json").read_text())
        return cls(manifest["rules_hash"], *map(rows, cls._fields[1:]))


def masked(row):
    values = {name: "***" for name in ("target_value", "observed_value") if row[name] is not None}
    return row | values | {"delta": None, "allowed": None}


class Model:
    """Takes the nights by their dates, the pruned ones too, and the paths that are secret."""

    def __init__(self, nights, secrets=()):
        self.runs, self.dates = nights, sorted(nights)
        self.documents, self.rejected, self.leaves = {}, {}, defaultdict(dict)
        for day, night in nights.items():
            for row in night.documents:
                self.documents[day, row["doc_id"]] = {"presence": "compared"} | row
            for row in night.rejects:
                self.rejected.setdefault((day, row["doc_id"]), row.get("labels") or {})
            for row in night.leaves:
                shown = masked(row) if row["path"] in secrets else row
                self.leaves[day, row["doc_id"]][row["path"]] = {"expected": None} | shown
        self.ids = {doc_id for _, doc_id in [*self.documents, *self.rejected]}

    def sightings(self):
        for day in self.dates:
            for doc_id in self.ids:
                last, document = self.seen_before(day, doc_id), self.documents.get((day, doc_id))
                labels = document["labels"] if document else {}
                if self.is_missed(day, doc_id):
                    labels = self.known_labels(day, doc_id)
                elif not self.is_seen(day, doc_id):
                    continue
                otherwise = "rejected" if (day, doc_id) in self.rejected else "absent"
                presence = document["presence"] if document else otherwise
                yield day, doc_id, presence, last, labels.get("site")

    def known_labels(self, day, doc_id):
        labels = {}
        for place in ((d, doc_id) for d in self.dates if d <= day):
            labels |= self.documents.get(place, {}).get("labels", self.rejected.get(place, {}))
        return labels

    def absent_documents(self):
        for before, day in zip([None, *self.dates], self.dates, strict=False):
            for doc_id in self.ids:
                document = self.documents.get((day, doc_id))
                is_silent = document and document["presence"] == "silent"
                if is_silent or (not document and (before, doc_id) in self.documents):
                    labels = (document or self.documents[before, doc_id])["labels"]
                    yield day, doc_id, before, labels.get("site")

    def is_seen(self, day, doc_id):
        return self.documents.get((day, doc_id), {"presence": "silent"})["presence"] != "silent"

    def is_compared(self, day, doc_id):
        return self.documents.get((day, doc_id), {}).get("presence") == "compared"

    def seen_before(self, day, doc_id):
        return max((d for d in self.dates if d < day and self.is_compared(d, doc_id)), default=None)

    def is_missed(self, day, doc_id):
        if self.is_seen(day, doc_id):
            return False
        last = max((d for d in self.dates if d < day and self.is_seen(d, doc_id)), default=None)
        is_named = (day, doc_id) in self.documents or (day, doc_id) in self.rejected
        return is_named or (last is not None and (day - last).days <= 30)

    def drift(self, day, doc_id):
        rows = self.leaves[day, doc_id] if self.is_compared(day, doc_id) else {}
        return {path for path, row in rows.items() if row["deviates"]}

    def changes(self):
        for day in self.dates:
            for doc_id in self.ids:
                if self.is_seen(day, doc_id) or self.is_missed(day, doc_id):
                    last = self.seen_before(day, doc_id)
                    now, before = self.drift(day, doc_id), self.drift(last, doc_id)
                    for path in now:
                        yield day, doc_id, path, "persisting" if path in before else "new"
                    for path in before - now:
                        yield day, doc_id, path, self._ending(day, last, doc_id, path)

    def _ending(self, day, last, doc_id, path):
        if not self.is_compared(day, doc_id):
            return "unknown"
        row, earlier = self.leaves[day, doc_id].get(path), self.leaves[last, doc_id][path]
        if row and row["status"] != "in_tolerance":
            return "excused"
        tonight, then = self.documents[day, doc_id], self.documents[last, doc_id]
        if (
            self.runs[day].rules_hash == self.runs[last].rules_hash
            and tonight["labels"] == then["labels"]
            and not (tonight["own_rules"] or then["own_rules"])
        ):
            return "fixed"
        if not row:
            return "unknown"
        values = row["target_value"], row["observed_value"]
        if "***" not in values and None not in values:
            distance = abs(Decimal(values[1]) - Decimal(values[0]))
            if distance <= Decimal(str(earlier["allowed"] or 0)):
                return "fixed"
        is_same = row["expected"] not in (None, "***") and row["expected"] == earlier["expected"]
        return "fixed" if is_same else "excused"

    def episodes(self):
        for doc_id in self.ids:
            opened = {}
            for day in (day for day in self.dates if self.is_compared(day, doc_id)):
                now = self.drift(day, doc_id)
                for path in opened.keys() - now:
                    days = opened.pop(path)
                    yield doc_id, path, days[0], day, len(days)
                for path in now:
                    opened.setdefault(path, []).append(day)
            yield from ((doc_id, path, days[0], None, len(days)) for path, days in opened.items())

    def open_drift(self):
        latest = self.dates[-1]
        for doc_id, path, since, closed, runs in self.episodes():
            is_seen = self.is_seen(latest, doc_id)
            if closed is None and (is_seen or self.is_missed(latest, doc_id)):
                last = (
                    latest if self.is_compared(latest, doc_id) else self.seen_before(latest, doc_id)
                )
                yield (
                    doc_id,
                    path,
                    since,
                    runs,
                    last,
                    self.leaves[last, doc_id][path]["observed_value"],
                )
