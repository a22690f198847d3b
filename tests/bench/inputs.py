"""The benchmark's inputs. Each is made once, and kept under `build/bench`."""

import compileall
import json
import random
import shutil
import subprocess
import sys
from datetime import date, timedelta
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import pipeline
from pipeline.report.tables import SIDES
from tests.bench import make_fleet
from tests.support import nested_strings

HERE = Path(__file__).parent
FOLDER = HERE.parent.parent / "build/bench"
RULES = HERE / "fleet_rules.json"
LABELS = {"site": "/target/site/name"}
LAST_NIGHT = date(2026, 10, 28)


def kept(name, make):
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(FOLDER / f"{name}.partial")
        (FOLDER / f"{name}.partial").rename(path)
    return path


def release(commit):
    """The source at a commit, compiled as an installed package is."""

    def make(path):
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        git = ["git", "-C", HERE.parent.parent, "archive", commit, "pipeline", "sql"]
        subprocess.run(["tar", "-x", "-C", path], input=subprocess.check_output(git), check=True)
        compileall.compile_dir(path, quiet=1)

    return kept(f"release-{commit}", make)


def released(commit):
    """The command of that commit. With -P, Python does not look in the working folder first."""
    return ["env", f"PYTHONPATH={release(commit)}", sys.executable, "-P", "-m", "pipeline"]


def fleet(kind, pairs, seed=1):
    return kept(
        f"{kind}-{pairs}-{seed}.jsonl", lambda path: make_fleet.main(kind, pairs, path, seed)
    )


def records(pairs):
    with fleet("uniform", pairs).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def structs(pairs):
    """Without the port that is now and then a string, which a struct cannot hold."""

    def make(path):
        def mended(record):
            record["observed"]["network"]["port"] = 8883
            return record

        type_ = pa.array(map(mended, islice(records(pairs), 2000))).type
        rows = pa.array(map(mended, records(pairs)), type_)
        pq.write_table(pa.Table.from_struct_array(rows), path)

    return kept(f"structs-{pairs}.parquet", make)


def json_text(pairs):
    """Parquet with each side as a string, as pyarrow writes it unless told otherwise."""

    def make(path):
        def text(record):
            sides = ("target", "observed")
            return record | {side: json.dumps(record[side], ensure_ascii=False) for side in sides}

        pq.write_table(pa.Table.from_pylist(list(map(text, records(pairs)))), path)

    return kept(f"text-{pairs}.parquet", make)


def delta(times):
    """The rows of `json_text` for 100,000 pairs, so many times over under new ids."""

    def make(path):
        from deltalake import write_deltalake

        shutil.rmtree(path, ignore_errors=True)
        rows = pq.read_table(json_text(100_000))
        for turn in range(times):
            ids = pc.binary_join_element_wise(rows["doc_id"], str(turn), "-")
            write_deltalake(path, rows.set_column(0, "doc_id", ids), mode="append")

    return kept(f"delta-{times}", make)


def repeated(source, times, name):
    """A file so many times over, under new ids. Each copy of a feed is scattered over the whole."""

    def make(path):
        lines = source.read_bytes().splitlines(keepends=True)
        rng = random.Random(name)
        first_copy = [rng.randrange(times) for _ in lines]
        with path.open("wb") as file:
            for turn in range(times):
                file.writelines(
                    line.replace(b'"pump-', b'"%03d-' % ((first + turn) % times), 1)
                    for line, first in zip(lines, first_copy, strict=True)
                )

    return kept(f"{name}-{times}.jsonl", make)


def as_one_value(source, *, wrapped):
    """The records of a JSONL file as a JSON array, bare or in an envelope at `/value`."""

    def make(path):
        with source.open("rb") as lines, path.open("wb") as file:
            file.write(b'{"@odata.context": "devices", "value": [' if wrapped else b"[")
            file.writelines(b"," * bool(number) + line for number, line in enumerate(lines))
            file.write(b'], "count": null}' if wrapped else b"]")

    return kept(f"{source.stem}-{'envelope' if wrapped else 'array'}.json", make)


def feed(side, pairs):
    def make(path):
        lines = [
            json.dumps({"doc_id": r["doc_id"], **r[side]}, ensure_ascii=False) + "\n"
            for r in records(pairs)
        ]
        random.Random(side).shuffle(lines)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(lines)

    return kept(f"{side}-{pairs}.jsonl", make)


def observed(devices, seed=1):
    """The observed side of the uniform fleet."""

    def make(path):
        rng = random.Random(seed)
        with path.open("w", encoding="utf-8") as file:
            for number in range(devices):
                target = make_fleet.target_state(rng, rng.randint(1, 8), ragged=False)
                state = make_fleet.observed_state(rng, target, ragged=False)
                print(
                    json.dumps({"doc_id": f"pump-{number:08}", **state}, ensure_ascii=False),
                    file=file,
                )

    return kept(f"uniform-observed-{devices}-{seed}.jsonl", make)


def readings(pairs, paths):
    """Every path is noisy, and has a name with no digit, so that none is like another."""

    def make(path):
        rng = random.Random(1)
        names = ["".join(rng.choices("ghijklmnopqrstuvwxyz", k=8)) for _ in range(paths)]
        with path.open("w") as file:
            for number in range(pairs):
                observed = {name: round(rng.gauss(50, 0.5), 2) for name in names}
                sides = {"target": dict.fromkeys(names, 50), "observed": observed}
                print(json.dumps({"doc_id": number} | sides), file=file)

    return kept(f"readings-{pairs}-{paths}.jsonl", make)


def with_own_rules(pairs):
    def make(path):
        with path.open("w", encoding="utf-8") as file:
            for number, record in enumerate(records(pairs)):
                own = [{"field": "/pump/pressure_bar", "tolerance_abs": 0.1 + number / 1e7}]
                file.write(json.dumps(record | {"tolerances": own}, ensure_ascii=False) + "\n")

    return kept(f"own-rules-{pairs}.jsonl", make)


def respelled(name, pairs, change):
    """The uniform fleet, with something added to or changed in each record."""

    def make(path):
        rng = random.Random(name)
        with path.open("w", encoding="utf-8") as file:
            for number, record in enumerate(records(pairs)):
                change(record["target"], record["observed"], number, rng)
                print(json.dumps(record, ensure_ascii=False), file=file)

    return kept(f"{name}-{pairs}.jsonl", make)


def two_spellings(target, observed, number, rng):
    """Seven leaves, a tenth of all. None is written alike, and no two devices share an address."""
    high, low = divmod(number, 1 << 16)
    minutes, size, vlan = rng.randint(1, 600), rng.randint(1, 64), rng.randint(2, 4000)
    spellings = {
        "ip": (f"2001:db8::{high:x}:{low:x}", f"2001:0DB8:0:0:0:0:{high:04X}:{low:04X}"),
        "mac": (f"02:00:00:{number.to_bytes(3).hex(':')}", f"0200.00{high:02X}.{low:04X}"),
        "duration": (f"{minutes}m", f"{minutes // 60}h{minutes % 60}m0s"),
        "quantity": (f"{size}Gi", f"{1024 * size}Mi"),
        "boolean": (True, rng.choice(["yes", "on"])),
        "ranges": (f"1,{vlan}-{vlan + 2}", f"{vlan},{vlan + 1},{vlan + 2},1"),
        "text": ("Keep out", "Keep  out\n"),
    }
    for side, document in enumerate((target, observed)):
        document["as"] = {kind: both[side] for kind, both in spellings.items()}


def with_a_password(target, observed, number, rng):
    target["wifi"] = observed["wifi"] = {"password": f"{rng.getrandbits(64):x}"}


def with_a_variable(target, observed, number, rng):
    variable = {"name": "DB_PASSWORD", "value": f"{rng.getrandbits(64):x}"}
    target["env"] = observed["env"] = [{"name": "TZ", "value": "UTC"}, variable]


def with_a_url(target, observed, number, rng):
    target["hub"] = observed["hub"] = f"mqtts://pump:{rng.getrandbits(64):x}@hub.example"


def one_spelling(target, observed, number, rng):
    two_spellings(target, observed, number, rng)
    observed["as"] = target["as"]


def pump_as_text(target, observed, *_):
    for document in (target, observed):
        document["pump"] = json.dumps(document["pump"])


def one_server(target, observed, *_):
    target["network"]["dns"], observed["network"]["dns"] = ["192.0.2.1"], "192.0.2.1"


def shuffled_sensors(target, observed, _, rng):
    """All but one are as in the target."""
    observed["sensors"][1:] = target["sensors"][1:]
    rng.shuffle(observed["sensors"])


def with_a_null(target, observed, *_):
    observed["pump"]["fault"] = None


def with_prefixes(target, observed, *_):
    for key in list(observed):
        observed[f"acme-pump:{key}"] = observed.pop(key)


def one_deep_record(target, observed, number, _):
    if not number:
        target["nested"] = observed["nested"] = nested_strings(60)


def rules_with(name, **more):
    rules = json.loads(RULES.read_text())
    for option, value in more.items():
        rules[option] = rules[option] + value if option in rules else value
    return kept(f"{name}.json", lambda path: path.write_text(json.dumps(rules)))


def pins(pairs):
    """As `accept` writes them: 10,000 devices have a waiver each, and first those that drift."""

    def make(path):
        def waiver(record):
            target, observed = (record[side]["pump"]["pressure_bar"] for side in SIDES)
            pin = f"observed: {{/pump/pressure_bar: {observed}}}"
            return -abs(
                observed - target
            ), f'  - {{ids: ["{record["doc_id"]}"], {pin}, reason: "ok"}}'

        waivers = sorted(map(waiver, records(pairs)))[:10_000]
        path.write_text("\n".join(["waivers:", *(line for _, line in waivers)]))

    return kept(f"pins-{pairs}.yaml", make)


def many_rules():
    """Of every kind of pattern, and many of them share a prefix with the fleet's paths."""
    forms = ["/pump/x{}", "/sensors/*/x{}", "/sensors/{}/value", "/x{}/*"]
    entries = [{"field": forms[n % 4].format(n), "tolerance_ratio": 0.02} for n in range(9996)]
    return rules_with("many-rules", tolerances=entries)


def policy(pairs):
    """20 expectations of every kind, which match half of the rows; severities; 1,000 waivers."""
    conditions = {
        "/firmware": {"min_version": "2.3"},
        "/model": {"matches": "PX-[1-8]00"},
        "/site/name": {"present": True},
        "/site/lat": {"min": -90, "max": 90},
        "/site/lon": {"min": -180, "max": 180},
        "/pump/pressure_bar": {"min": 2, "max": 8},
        "/pump/rpm": {"one_of": [1450, 2900, 3500]},
        "/pump/mode": {"one_of": ["auto", "eco"]},
        "/pump/motor/volts": {"min": "target"},
        "/pump/motor/amps": {"max": 29.5},
        "/network/host": {"matches": r"gw-[0-9]+\.plant\.example"},
        "/network/port": {"one_of": [8883, 443]},
        "/network/tls": {"one_of": [True]},
        "/network/dns/*": {"matches": r"192\.0\.2\.[0-9]+"},
        "/network/telnet": {"present": False},
        "/debug": {"present": False},
        "/sensors/*/kind": {"one_of": ["temp", "vibration", "humidity"]},
        "/sensors/*/value": {"min": 0, "max": 119},
        "**/high": {"max": "target"},
        "/certificate": {"after": "+30d"},
    }
    waiver = {"fields": ["/pump/*", "/firmware"], "until": "2099-01-01"}
    return rules_with(
        f"policy-{pairs}",
        expect=[{"field": field} | one for field, one in conditions.items()],
        critical_fields=["/firmware", "/pump/*"],
        minor_fields=["/calibration/*", "**/low"],
        waivers=[
            waiver | {"ids": [f"pump-{n * pairs // 1000:08}"], "reason": f"CHG-{n}"}
            for n in range(1000)
        ],
    )


def fading(dates, devices):
    """A report with one more device silent each night, and new and fixed drift on the others."""

    def make(path):
        shutil.rmtree(path, ignore_errors=True)
        layout = pipeline.Layout(target_at="/target", observed_at="/observed", labels=LABELS)
        observed = FOLDER / "night.jsonl"
        targets = fleet("uniform", devices)
        records = list(map(json.loads, targets.read_bytes().splitlines()))
        for night in range(dates):
            rng = random.Random(night)
            with observed.open("w") as file:
                for record in records[night:]:
                    state = make_fleet.observed_state(rng, record["target"], ragged=False)
                    print(json.dumps(record | {"observed": state}), file=file)
            day = LAST_NIGHT - timedelta(dates - 1 - night)
            files = {"target": targets, "observed": observed, "rules": RULES, "out": path}
            pipeline.run(pipeline.Job(**files, layout=layout, run_date=day))
        observed.unlink()

    return kept(f"fading-{dates}-{devices}", make)


def all_drifted(night, pairs):
    """Pairs in which every one of each device's 60 leaves deviates."""

    def make(path):
        with path.open("w") as file:
            for number in range(pairs):
                target = {f"k{key}": key for key in range(60)}
                observed = dict.fromkeys(target, -1 - (number * 7 + night) % 5000 / 8)
                record = {"doc_id": f"pump-{number:08}", "site": f"s{number % 20}"}
                print(json.dumps(record | {"target": target, "observed": observed}), file=file)

    return kept(f"drifted-{night}-{pairs}.jsonl", make)


def with_own_sites(pairs):
    """Pairs that are all in one region, and each at a site of its own."""

    def make(path):
        with path.open("w") as file:
            for number, record in enumerate(records(pairs)):
                print(json.dumps(record | {"region": "eu", "site": f"s{number}"}), file=file)

    return kept(f"own-sites-{pairs}.jsonl", make)


def yaml_files(pairs):
    """A folder for each side, with a file for each device."""
    from ruamel.yaml import YAML

    def make(path):
        yaml = YAML(typ="safe")
        yaml.default_flow_style = False
        for record in records(pairs):
            for side in ("target", "observed"):
                (path / side).mkdir(parents=True, exist_ok=True)
                yaml.dump(record[side], path / side / f"{record['doc_id']}.yaml")

    return kept(f"yaml-{pairs}", make)


def layered(devices, hosts=2000):
    """A folder with four levels of layers, the devices that follow them, and the same as pairs."""
    from ruamel.yaml import YAML

    def make(path):
        rng, yaml = random.Random(0), YAML(typ="safe")
        yaml.default_flow_style = False

        def layer(name, keys, model=1):
            state = make_fleet.target_state(rng, model, ragged=False)
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            yaml.dump(part := {key: state[key] for key in keys}, path / f"{name}.yaml")
            return part

        base = layer("base", ["firmware", "network", "calibration", "alerts", "meta"])
        models = [layer(f"model/PX-{n}00", ["model", "pump", "sensors"], n) for n in range(1, 9)]
        sites = [layer(f"site/s{number}", ["site", "network"]) for number in range(20)]
        with (path / "pairs.jsonl").open("w") as pairs, (path / "feed.jsonl").open("w") as feed:
            for number in range(devices):
                doc_id, site = f"pump-{number:08}", rng.randrange(len(sites))
                target = base | rng.choice(models) | sites[site]
                if number % (devices // hosts) == 0:
                    target |= layer(f"host/{doc_id}", ["firmware", "calibration"])
                observed = make_fleet.observed_state(rng, target, ragged=False)
                record = {"doc_id": doc_id, "site": f"s{site}", "observed": observed}
                print(json.dumps(record), file=feed)
                print(json.dumps(record | {"target": target}), file=pairs)

    return kept(f"layered-{devices}", make)


def scratch():
    shutil.rmtree(FOLDER / "out", ignore_errors=True)
    return FOLDER / "out"
