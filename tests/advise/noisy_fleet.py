"""A seeded fleet of chargers with every kind of noise, and with faults whose places are known."""

import random

SITES = ["Oslo", "Lyon", "Pune", "Austin", "Zürich"]
MODELS = ["AC-11", "AC-22", "DC-50", "DC-150"]


def night(seed, day, devices):
    """Returns the records, and each fault's `(doc_id, path)` once the arrays go by name."""
    rng, records, faults = random.Random(f"{seed}/{day}"), [], set()
    for number in range(devices):
        own = random.Random(f"{seed}/device/{number}")
        labels = {"site": own.choice(SITES), "model": own.choice(MODELS)}
        target = _target(own)
        observed = _observed(rng, target, day)
        doc_id = f"c-{number}"
        faults |= {(doc_id, path) for path in _plant(rng, observed, **labels)}
        records.append({"doc_id": doc_id, **labels, "target": target, "observed": observed})
    return records, faults


def _target(rng):
    return {
        "firmware": "2.10",
        "volts": 230.0,
        "limit_w": rng.choice([3700.0, 11_000.0, 50_000.0, 150_000.0]),
        "rssi": -70,
        "gain": "1.50",
        "port": 8883,
        "mode": "Auto",
        "proxy": None,
        "tags": [],
        "dns": ["192.0.2.1", "192.0.2.2", "192.0.2.3"],
        "calibration": [round(rng.gauss(1, 0.1), 4) for _ in range(4)],
        "plugs": [
            {"id": name, "amps": 32.0, "c": c, "wh": 0, "cards": ["rfid", "app", "bank"]}
            for name, c in [("left", 40.0), ("right", 41.0), ("rear", 20.0)]
        ],
        "peers": {f"{rng.getrandbits(48):012x}": {"ms": 20.0} for _ in range(2)},
        "wifi": {"psk": f"SECRET-{rng.getrandbits(32)}"},
        "clock": "2026-03-01T00:00:00Z",
        "meta": {
            "seen": "2026-01-01T00:00:00Z",
            "uptime": 0,
            "n": rng.randrange(10**6),
            "etag": "",
        },
    }


def _observed(rng, target, day):
    def noisy(value, sigma):
        return round(rng.gauss(value, sigma), 4)

    def shuffled(values):
        return rng.sample(values, len(values))

    plugs = [
        plug
        | {"amps": noisy(plug["amps"], 0.1), "cards": shuffled(plug["cards"])}
        | {"wh": rng.randrange(1, 10**6)}
        | {"c": noisy(plug["c"], 0.05 if plug["id"] == "rear" else 1)}
        for plug in target["plugs"]
    ]
    second = rng.choice(["2026-02-28T23:59:59", "2026-03-01T00:00:00"])
    observed = target | {
        "volts": noisy(230, 0.5),
        "limit_w": noisy(target["limit_w"], 0.004 * target["limit_w"]),
        "rssi": rng.randint(-74, -66),
        "gain": f"{rng.uniform(1.45, 1.55):.3f}",
        "port": "8883" if rng.random() < 0.4 else 8883,
        "mode": rng.choice(["auto", "AUTO", "Auto"]),
        "dns": shuffled(target["dns"]),
        "calibration": [
            noisy(one, 0.002) if rng.random() < 0.6 else one for one in target["calibration"]
        ],
        "plugs": shuffled(plugs),
        "peers": {name: {"ms": noisy(20, 0.5)} for name in target["peers"]},
        "clock": f"{second}.{rng.randrange(1000):03}Z",
        "meta": {
            "seen": f"2026-03-0{day}T{rng.randrange(24):02}:{rng.randrange(60):02}:00Z",
            "uptime": rng.randrange(10**7),
            "n": target["meta"]["n"] + rng.randrange(1, 5000 * day),
            "etag": f"{rng.getrandbits(64):x}",
        },
        "hardware": "B",
        "leases": {f"{rng.getrandbits(32):08x}": rng.randrange(9)},
    }
    if rng.random() < 0.5:
        del observed["proxy"]
    if rng.random() < 0.3:
        observed["tags"] = None
    return observed


def _plant(rng, observed, site, model):
    """Yields each path that it makes wrong."""
    if site == "Oslo":
        observed["firmware"] = "2.1"
        yield "/firmware"
    if site == "Pune":
        observed["dns"].append("203.0.113.9")
        yield "/dns/203.0.113.9"
    if model == "DC-50":
        observed["volts"] = round(observed["volts"] + 5, 4)
        yield "/volts"
    if rng.random() < 0.01:
        observed["plugs"].append({"id": "extra", "wh": 5})
        yield from ("/plugs/extra/id", "/plugs/extra/wh")
    few = {
        "/telnet": lambda: observed.update(telnet=True),
        "/debug/level": lambda: observed.update(debug={"level": 2}),
        "/mode": lambda: observed.update(mode="manual"),
        "/port": lambda: observed.update(port="1883"),
        "/proxy": lambda: observed.update(proxy="203.0.113.1"),
        "/wifi/psk": lambda: observed.update(wifi={"psk": "SECRET-old"}),
        "/meta/uptime": lambda: observed["meta"].pop("uptime"),
        "/meta/etag": lambda: observed["meta"].pop("etag"),
        "/limit_w": lambda: observed.update(limit_w=observed["limit_w"] * rng.choice([0.96, 1.04])),
        "/rssi": lambda: observed.update(rssi=-85),
        "/gain": lambda: observed.update(gain="1.7"),
        "/clock": lambda: observed.update(clock="2026-03-01T01:00:00Z"),
        "/calibration/2": lambda: observed["calibration"].__setitem__(2, 2.0),
        "/plugs/rear/c": lambda: next(p for p in observed["plugs"] if p["id"] == "rear").update(
            c=20.6
        ),
    }
    for path, spoil in few.items():
        if rng.random() < 0.01:
            spoil()
            yield path
