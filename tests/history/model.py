"""The history of a report in plain Python, one device and one date at a time."""

import json
from collections import defaultdict
from datetime import date
from decimal import Decimal
from typing import NamedTuple


class Night(NamedTuple):
    """The rows that one run wrote, and its manifest."""

    manifest: dict
    documents: list
    rejects: list
    leaves: list
    expectations_met: list | None

    @classmethod
    def of(cls, report):
        def rows(table):
            if (report.folder / table).exists():
                return [row for (row,) in report.rows(table, "struct_pack(*COLUMNS(*))")]
            return None

        manifest = json.loads((report.folder / "manifest.json").read_text())
        return cls(manifest, *map(rows, cls._fields[1:]))

    def policies(self, labels):
        """The rules, and the overrides for these labels."""
        rules = self.manifest["rules"]
        overrides = [
            override
            for override in rules.get("overrides", ())
            if all(labels.get(name) in values for name, values in override["when"].items())
        ]
        return [rules, *overrides]

    def lists(self, option, labels, path):
        """The fleets' patterns are a key at the top, or at any depth."""
        entries = (entry for policy in self.policies(labels) for entry in policy.get(option, ()))
        return any((one["field"] if option == "expect" else one).endswith(path) for one in entries)

    def waives(self, day, path):
        waivers = self.manifest["rules"].get("waivers", ())
        return any(path in one["fields"] and str(day) <= one["until"] for one in waivers)


class Deviation(NamedTuple):
    row: dict
    days: list
    """Those on which it was seen."""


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
        self.open, self._changes, self._closed, self._known_from = {}, [], [], {}
        for doc_id in self.ids:
            self._follow(doc_id)

    def _follow(self, doc_id):
        """Fills in what is `open` on a device after each date, and what changed."""
        deviations, start, last_named, is_gone = {}, date.min, None, False
        for day in self.dates:
            if is_gone and last_named and (day - last_named).days > 365:
                deviations, start = {}, day
            self._known_from[day, doc_id] = start
            last_named = day if self.is_named(day, doc_id) else last_named
            is_gone = not (self.is_seen(day, doc_id) or self.is_missed(day, doc_id))
            if self.is_compared(day, doc_id):
                deviations = self._judge(day, doc_id, deviations)
            elif not is_gone:
                self._changes += [(day, doc_id, path, "unknown") for path in deviations]
            self.open[day, doc_id] = deviations

    def _judge(self, day, doc_id, before):
        now = {}
        for path, row in self.leaves[day, doc_id].items():
            if row["deviates"]:
                now[path] = Deviation(row, [*(before[path].days if path in before else ()), day])
                self._changes.append((day, doc_id, path, "persisting" if path in before else "new"))
        for path in before.keys() - now.keys():
            change = self._ending(day, doc_id, path, before[path])
            self._changes.append((day, doc_id, path, change or "unknown"))
            if change:
                days = before[path].days
                self._closed.append((doc_id, path, days[0], day, len(days)))
            else:
                now[path] = before[path]
        return now

    def _ending(self, day, doc_id, path, deviation):
        """Returns None if it stays open."""
        night, row, earlier = self.runs[day], self.leaves[day, doc_id].get(path), deviation.row
        last = self.seen_before(day, doc_id)
        tonight, then = self.documents[day, doc_id], self.documents[last, doc_id]
        has_same_rules = (
            night.manifest["rules_hash"] == self.runs[last].manifest["rules_hash"]
            and tonight["labels"] == then["labels"]
            and not (tonight["own_rules"] or then["own_rules"])
        )
        if self._lacks_proof(day, doc_id, path, deviation):
            labels = self.known_labels(day, doc_id)
            is_dropped = night.lists("ignore_fields", labels, path) or (
                earlier["expected"] and not night.lists("expect", labels, path)
            )
            if (is_dropped and not has_same_rules) or night.waives(day, path):
                return "excused"
            return "unknown" if (day - deviation.days[-1]).days > 30 else None
        if row and row["status"] != "in_tolerance":
            return "excused"
        if has_same_rules and (deviation.days[-1] == last or not row):
            return "fixed"
        if not row:
            return "unknown"
        is_unchanged = number(row, "observed") == number(earlier, "observed")
        if is_unchanged and earlier["expected"] not in (None, row["expected"]):
            return "excused"
        return "fixed" if is_near(row, earlier) or has_same_condition(row, earlier) else "excused"

    def _lacks_proof(self, day, doc_id, path, deviation):
        night, row, earlier = self.runs[day], self.leaves[day, doc_id].get(path), deviation.row
        if row and row.get("waiver"):
            return False
        is_reported = (row and row["observed_type"]) or (
            night.manifest["only_deviations"]
            and (
                night.expectations_met is None
                or {"doc_id": doc_id, "path": path} in night.expectations_met
            )
        )
        if earlier["expected"] not in (None, "absent") and not is_reported:
            return True
        lost = self.documents[deviation.days[-1], doc_id]["labels"].keys()
        lost -= self.documents[day, doc_id]["labels"].keys()
        overrides = night.manifest["rules"].get("overrides", ())
        if not any(lost & override["when"].keys() for override in overrides):
            return False
        if (
            not row
            or row["status"] != "in_tolerance"
            or number(row, "target") != number(earlier, "target")
        ):
            return True
        return not (has_same_condition if earlier["expected"] else is_near)(row, earlier)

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

    def remembered(self, day, doc_id):
        """The dates up to this one, less those before the device was forgotten."""
        return [one for one in self.dates if self._known_from[day, doc_id] <= one <= day]

    def known_labels(self, day, doc_id):
        labels = {}
        for place in ((one, doc_id) for one in self.remembered(day, doc_id)):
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

    def is_named(self, day, doc_id):
        return (day, doc_id) in self.documents or (day, doc_id) in self.rejected

    def is_seen(self, day, doc_id):
        return self.documents.get((day, doc_id), {"presence": "silent"})["presence"] != "silent"

    def is_compared(self, day, doc_id):
        return self.documents.get((day, doc_id), {}).get("presence") == "compared"

    def seen_before(self, day, doc_id):
        earlier = self.remembered(day, doc_id)[:-1]
        return max((one for one in earlier if self.is_compared(one, doc_id)), default=None)

    def is_missed(self, day, doc_id):
        if self.is_seen(day, doc_id):
            return False
        last = max((d for d in self.dates if d < day and self.is_seen(d, doc_id)), default=None)
        return self.is_named(day, doc_id) or (last is not None and (day - last).days <= 30)

    def drifting(self):
        for day in self.dates:
            judged = (doc_id for doc_id in self.ids if self.is_compared(day, doc_id))
            places = ((day, doc_id) for doc_id in judged)
            yield (
                day,
                sum(bool(self.open[at]) or not self.documents[at]["conforms"] for at in places),
            )

    def changes(self):
        return self._changes

    def episodes(self):
        yield from self._closed
        for doc_id in self.ids:
            for path, (_, days) in self.open[self.dates[-1], doc_id].items():
                yield doc_id, path, days[0], None, len(days)

    def open_drift(self):
        latest = self.dates[-1]
        for doc_id in self.ids:
            if self.is_seen(latest, doc_id) or self.is_missed(latest, doc_id):
                for path, (row, days) in self.open[latest, doc_id].items():
                    yield doc_id, path, days[0], len(days), days[-1], row["observed_value"]


def number(row, side):
    value = row[f"{side}_value"]
    return value if value in (None, "***") else Decimal(value)


def is_near(row, earlier):
    values = row["target_value"], row["observed_value"]
    if "***" in values or None in values:
        return False
    return abs(Decimal(values[1]) - Decimal(values[0])) <= Decimal(str(earlier["allowed"] or 0))


def has_same_condition(row, earlier):
    return row["expected"] not in (None, "***") and row["expected"] == earlier["expected"]
