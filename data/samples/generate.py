"""Writes the sample fleets: `python data/samples/generate.py`. The values are made up."""

import copy
import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent
SITES = ["Lyon", "Oslo", "São Paulo", "東京"]
NIGHTS = [1, 2, 3, 5, 6, 7]
"""The days of March 2026. No run was made on the fourth."""
ROLLOUT = 6
"""The day on which the target moves to the encrypted port."""
PUMPS = range(1, 301)
SILENT = {27: 7, 111: 6, 174: 7, 202: 7, 255: 7}
"""Pumps that stop reporting, each with its first night of silence."""


def site_and_model(number):
    return SITES[number % 4], "PX-200" if number % 3 else "PX-400"


def target_of(model, night=7):
    port = 8883 if night >= ROLLOUT else 1883
    is_large = model == "PX-400"
    return {
        "firmware": "2.4.1",
        "pump": {
            "pressure_bar": 6 if is_large else 4,
            "flow_lpm": 320 if is_large else 180,
            "mode": "auto",
        },
        "network": {"port": port, "dns": ["192.0.2.1", "192.0.2.2"], "psk": "made-up-key-2026"},
        "sensors": [{"id": "inlet", "limit_c": 60}, {"id": "bearing", "limit_c": 85}],
    }


def observed_of(number, night):
    rng = random.Random(number * 100 + night)
    site, model = site_and_model(number)
    state = copy.deepcopy(target_of(model, night))
    pump, network = state["pump"], state["network"]
    wear = 0.04 * night if number in (5, 17, 30, 111) else 0
    pump["pressure_bar"] = round(pump["pressure_bar"] + wear + rng.uniform(-0.08, 0.08), 2)
    pump["flow_lpm"] = round(pump["flow_lpm"] * rng.uniform(0.987, 1.013), 1)
    rng.shuffle(network["dns"])
    rng.shuffle(state["sensors"])
    state["meta"] = {"uptime_s": rng.randint(1000, 9_000_000)}
    pump["motor_c"] = 84 if (number, night) == (22, 7) else rng.randint(48, 71)
    # A rollback spreads over one site, while other faults come and go.
    if site == "Oslo" and night >= 5 and number % 100 <= 30 * (night - 4):
        state["firmware"] = "2.3.9"
    if number > 40 and number % 7 < {6: 4, 7: 1}.get(night, 0):
        network["port"] = 1883
    if number == 8 and night < 7:
        pump["mode"] = "service"
    if model == "PX-400" and number % 5 == 0 and night == 7:
        pump["mode"] = "manual"
    if number == 12 and night >= 3:
        network["port"] = str(network["port"])
    if number == 19 and night >= 6:
        network["psk"] = "made-up-key-2025"
    if number == 22 and night == 7:
        pump["flow_lpm"] = 121.4
    if number == 20 and night >= 6:
        del pump["mode"]
    if number == 3 and night in (2, 5, 7):
        state["debug"] = {"level": 2}
    return state


def target_record(number, night=7):
    site, model = site_and_model(number)
    labels = {"site": site, "model": model}
    return {"doc_id": f"pump-{number:02}", **labels, "target": target_of(model, night)}


def observed_records(night, pumps=PUMPS):
    for number in pumps:
        if night < SILENT.get(number, 99):
            state = None if (number, night) == (34, 7) else observed_of(number, night)
            yield number, {"doc_id": f"pump-{number:02}", "observed": state}


def write_lines(name, records):
    (HERE / name).parent.mkdir(exist_ok=True)
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    (HERE / name).write_text("".join(lines), "utf-8")


def write_feeds():
    """Eight pumps: their own targets, a golden one for each model, and two readings of each."""
    models = {f"pump-{number:02}": site_and_model(number)[1] for number in range(1, 9)}
    write_lines("feeds/golden.jsonl", ({"model": m, **target_of(m)} for m in ("PX-200", "PX-400")))
    desired = [{"device": device, **target_of(model)} for device, model in models.items()]
    pq.write_table(pa.Table.from_pylist(desired), HERE / "feeds/desired.parquet")
    write_lines(
        "feeds/telemetry.jsonl",
        (
            {"device": device, "model": model, "at": f"2026-03-{night:02}T02:00:00Z"}
            | {"state": observed_of(number, night)}
            for night in (7, 6)
            for number, (device, model) in enumerate(models.items(), start=1)
            if (number, night) != (4, 7)
        ),
    )


def write_chargers():
    """The tutorial's raw export: noise everywhere, old firmware in Oslo, and a few faults.

    It has no targets. What the chargers should be is written by hand, in `chargers/intent/`.
    """
    rng, records, listed = random.Random(0), [], ["serial;site"]
    for number in range(1, 201):
        serial, site = f"{number:04}", SITES[number % 4]
        model, amps = ("AC22", 32) if number % 5 else ("DC50", 125)
        listed.append(f"{serial};{site}")
        record = {
            "serial": serial,
            "model": model,
            "firmware": "3.0.4" if site == "Oslo" else "3.1.0",
            "max_amps": {13: 16, 60: 32}.get(number, amps),
            "volts": 207.5 if number == 42 else round(rng.gauss(230, 0.5), 2),
            "cards": rng.sample(["rfid", "app", "bank"], 3),
            "uptime_s": rng.randrange(10**7),
            "rssi": rng.randint(-80, -50),
        }
        record |= {"telnet": True} if number in (7, 107) else {}
        records += [record] if number != 200 else []
    (HERE / "chargers/export").mkdir(parents=True, exist_ok=True)
    write_lines("chargers/export/2026-03-01.jsonl", records)
    (HERE / "chargers/fleet.csv").write_text("\n".join([*listed, ""]), "utf-8")


if __name__ == "__main__":
    write_lines("targets.jsonl", map(target_record, PUMPS))
    write_lines("earlier-targets.jsonl", (target_record(number, night=1) for number in PUMPS))
    for night in NIGHTS:
        write_lines(f"nights/2026-03-{night:02}.jsonl", (one for _, one in observed_records(night)))
    last = [
        {"doc_id": one["doc_id"], "target": target_record(number)["target"]} | one
        for number, one in observed_records(NIGHTS[-1], PUMPS[:40])
    ]
    write_lines("fleet.jsonl", last)
    as_text = [p | {side: json.dumps(p[side]) for side in ("target", "observed")} for p in last]
    pq.write_table(pa.Table.from_pylist(as_text), HERE / "fleet.parquet")
    write_feeds()
    write_chargers()
