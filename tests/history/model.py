"""The history of a report in plain Python, one device and one date at a time."""

from collections import defaultdict
from decimal import Decimal


class Model:
    def __init__(self, db):
        def rows(view):
            return db.sql(f"FROM {view}").to_arrow_table().to_pylist()

        self.runs = {row["run_date"]: row for row in rows("runs")}
        self.dates = sorted(self.runs)
        self.documents = {(row["run_date"], row["doc_id"]): row for row in rows("documents")}
        self.rejected = {(row["run_date"], row["doc_id"]) for row in rows("rejects")}
        self.leaves = defaultdict(dict)
        for row in rows("leaves"):
            self.leaves[row["run_date"], row["doc_id"]][row["path"]] = row
        self.ids = {doc_id for _, doc_id in self.documents}

    def is_seen(self, day, doc_id):
        return self.documents.get((day, doc_id), {"presence": "silent"})["presence"] != "silent"

    def seen_before(self, day, doc_id):
        return max((d for d in self.dates if d < day and self.is_seen(d, doc_id)), default=None)

    def is_missed(self, day, doc_id):
        if self.is_seen(day, doc_id):
            return False
        last = self.seen_before(day, doc_id)
        is_named = (day, doc_id) in self.documents or (day, doc_id) in self.rejected
        return is_named or (last is not None and (day - last).days <= 30)

    def drift(self, day, doc_id):
        rows = self.leaves[day, doc_id] if self.is_seen(day, doc_id) else {}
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
        if self.is_missed(day, doc_id) or self.documents[day, doc_id]["presence"] == "untargeted":
            return "unknown"
        row, earlier = self.leaves[day, doc_id].get(path), self.leaves[last, doc_id][path]
        if row and row["status"] != "in_tolerance":
            return "excused"
        tonight, then = self.documents[day, doc_id], self.documents[last, doc_id]
        if (
            self.runs[day]["rules_hash"] == self.runs[last]["rules_hash"]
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
            for day in (day for day in self.dates if self.is_seen(day, doc_id)):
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
            if closed is None and self.is_seen(latest, doc_id):
                yield doc_id, path, since, runs, latest
            elif closed is None and self.is_missed(latest, doc_id):
                yield doc_id, path, since, runs, self.seen_before(latest, doc_id)
