"""Which deviations make one problem, case by case."""

import random
from datetime import date, timedelta

import pytest

import pipeline
from tests.support import pair, query, write_lines

SETTINGS = {f"s{number}": "good" for number in range(8)}
PATHS = [f"/{name}" for name in SETTINGS]
DISK = {"serial": "A", "model": "M1", "firmware": "1", "gb": 4000, "rpm": 7200, "wwn": "w"}
DISK |= {"vendor": "V", "sector": 512, "bus": "sas"}
TARGET = SETTINGS | DISK | {"fw": "2.4", "link": "up", "bar": 4, "volts": 230}
RULES = {
    "tolerances": [
        {"field": "/bar", "tolerance_abs": 0.1},
        {"field": "/volts", "tolerance_abs": 1},
        {"field": "/gb", "tolerance_ratio": 0.02},
    ]
}
BAD = dict.fromkeys(SETTINGS, "bad")


def on(numbers, **values):
    return dict.fromkeys(numbers, values)


def noise(day, path="bar", devices=200):
    rng = random.Random(f"{day}{path}")
    allowed = 0.1 if path == "bar" else 1
    return {
        number: {path: round(TARGET[path] + rng.choice([-1, 1]) * rng.uniform(1.1, 2) * allowed, 2)}
        for number in rng.sample(range(devices), rng.randint(1, 30))
    }


@pytest.fixture
def night(run):
    """Runs a day, and returns its problems, the oldest first. A device at None is absent."""

    def run_night(day, *faults, targets=None, devices=200, **settings):
        records = []
        for number in range(devices):
            own = [fault.get(number, {}) for fault in faults]
            if None not in own:
                observed = TARGET | {path: value for one in own for path, value in one.items()}
                target = TARGET | (targets or {}).get(number, {})
                records.append(pair(f"d{number}", target, observed, site=f"s{number // 20}"))
        run_date = date(2026, 2, 28) + timedelta(day)
        settings = {"rules": RULES, "labels": {"site": "/site"}} | settings
        run(records, run_date=run_date, **settings)
        with pipeline.open_report("report") as db:
            rows = db.sql(f"FROM problems WHERE run_date = '{run_date}'")
            return rows.order("opened, devices DESC, paths").to_arrow_table().to_pylist()

    return run_night


def told(problems, *columns):
    rows = [tuple(problem[column] for column in columns) for problem in problems]
    return [row[0] for row in rows] if len(columns) == 1 else rows


@pytest.mark.parametrize("devices", [1, 5, 100])
@pytest.mark.sample(1)
def test_one_change_of_eight_settings_on_nearly_the_same_devices(night, devices):
    change = on(range(devices), **BAD)
    for number in range(1, min(devices, 9)):
        change[number] = BAD | {f"s{number - 1}": "good"}
    night(1)
    (problem,) = night(2, change)
    assert told([problem], "devices", "paths", "cause") == [(devices, PATHS, "device")]


def test_a_mild_reading_on_most_of_a_few_changed_devices_is_of_the_change(night):
    assert told(night(1, on(range(3), **BAD), on(range(2), volts=232)), "devices") == [3]


def test_a_change_stays_apart_from_one_that_overlaps_it_and_from_noise(night):
    faults = on(range(100), **BAD), on(range(30, 150), link="down"), noise(1)
    assert told(night(1, *faults), "paths") == [["/link"], PATHS, ["/bar"]]


def test_a_replaced_disk_is_not_split_by_what_it_shares_with_other_faults(night):
    disk = {name: value * 2 for name, value in DISK.items()} | {"gb": 3840}
    others = on([8, 9], firmware="11"), on([10], rpm=14400)
    problems = night(1, on([7], **disk), *others)
    with pipeline.open_report("report") as db:
        found = db.sql("SELECT DISTINCT problem_id FROM open_drift WHERE doc_id = 'd7'").fetchall()
    (its,) = (problem for problem in problems if [(problem["problem_id"],)] == found)
    assert len(its["paths"]) == 9


def test_a_change_that_spreads_and_is_undone_in_parts(night):
    half = dict(list(BAD.items())[:4])
    nights = [on(range(3), **BAD), on(range(50), **BAD), on(range(500), **BAD)]
    nights += [on(range(500), **half), on(range(100), **half), {}]
    found = [night(day, faults, devices=600) for day, faults in enumerate(nights, start=1)]
    rows = [problem for (problem,) in found]
    assert len(set(told(rows, "problem_id"))) == 1
    assert told(rows, "state", "devices", "joined", "recovered") == [
        ("opened", 3, 3, 0),
        ("ongoing", 50, 47, 0),
        ("ongoing", 500, 450, 0),
        ("ongoing", 500, 0, 0),
        ("ongoing", 100, 0, 400),
        ("closed", 0, 0, 100),
    ]
    assert told(rows[-1:], "ended_by", "paths") == [("device", ["/s0", "/s1", "/s2", "/s3"])]


def test_a_change_that_returns_soon_after_its_last_part_was_undone(night):
    night(1, on(range(50), **BAD))
    night(2, on(range(10), **BAD))
    night(12)
    (problem,) = night(15, on(range(50), **BAD))
    assert told([problem], "state", "devices") == [("reopened", 50)]


@pytest.mark.parametrize(
    ("first", "again"), [({"link": "down"}, {"link": "slow"}), ({"bar": 4.2}, {"bar": 9})]
)
@pytest.mark.sample(1)
def test_a_fault_that_comes_back_within_seven_days_with_any_value(night, first, again):
    (problem,) = night(25, on([1], **first))
    night(27)
    (back,) = night(34, on([1], **again))
    assert told([back], "problem_id", "state", "reopenings", "opened") == [
        (problem["problem_id"], "reopened", 1, problem["opened"])
    ]
    night(35)
    assert told(night(43, on([1], **again)), "state", "reopenings") == [("opened", 0)]


def test_a_target_that_moves_and_moves_again(night):
    """d0 to d39 had an older target, d100 on never had another, and d90 is stuck."""
    old, stuck = on(range(40), fw="2.2") | on(range(40, 100), fw="2.3"), on([90], fw="1.0")
    night(1, old, stuck, targets=old)
    fault, rollout = night(2, old, stuck, on(range(30), fw="2.4"), on([150], fw="0.9"))[:2]
    assert told([fault, rollout], "devices", "cause") == [(1, None), (69, "target")]
    title = "The target of /fw moved to 2.4 on 03-02: {} of 99 devices have followed."
    assert rollout["title"] == title.format(30)

    lagging = on(range(80, 100), fw="2.3")
    assert night(3, lagging, stuck)[1]["title"] == title.format(80)
    _, first, second = night(4, lagging, stuck, targets=on(range(100), fw="2.5"))
    assert told([first, second], "state", "devices", "cause") == [
        ("closed", 0, "target"),
        ("opened", 99, "target"),
    ]
    assert first["title"].endswith("80 of 99 devices had followed when it moved again.")


def test_a_lagging_device_that_breaks_leaves_the_rollout(night):
    old, moved = on(range(10), fw="2.2"), on(range(30), fw="2.5")
    night(1, old, targets=old)
    night(2, old, targets=moved)
    problems = night(3, old, on([1], fw="2.4"), on([2], fw="broken"), targets=moved)
    assert told(problems, "devices", "cause", "followed") == [
        (29, "target", 0),
        (1, "device", None),
    ]


def test_a_rollout_in_stages_is_one_and_a_move_back_is_another(night):
    night(1)
    (canaries,) = night(2, targets=on(range(3), fw="2.5"))
    (wave,) = night(12, on(range(3), fw="2.5"), targets=on(range(100), fw="2.5"))
    assert told([wave], "problem_id", "devices", "followed") == [(canaries["problem_id"], 97, 3)]
    _, back = night(13, on(range(3), fw="2.5"))
    assert told([back], "state", "devices") == [("opened", 3)]
    assert "opened" in told(night(14, targets=on(range(100), fw="2.5")), "state")


def test_targets_that_move_each_to_its_own_value(night):
    night(1)
    for day in (2, 3, 4):
        problems = night(day, targets={n: {"wwn": f"{day}-{n}"} for n in range(50)})
        assert told(problems[-1:], "state", "title") == [
            ("opened", f"The target of /wwn moved on 03-0{day}: 50 devices have yet to follow.")
        ]


def test_noise_is_one_problem_a_path_night_after_night(night):
    ids = set()
    for day in range(1, 12):
        problems = night(day, noise(day, devices=40), noise(day, "volts", devices=40))
        assert sorted(told(problems, "paths")) == [["/bar"], ["/volts"]]
        ids.update(told(problems, "problem_id"))
    assert len(ids) == 2


@pytest.mark.parametrize("was", ["fine", "straying", "straying before"])
@pytest.mark.parametrize("reading", [9.5, None])
@pytest.mark.sample(1)
def test_a_reading_far_beyond_the_noise_or_lost_is_another_problem(night, was, reading):
    night(1, noise(1), on([199], bar=4 if was == "fine" else 4.15))
    night(2, noise(2), on([199], bar=4.15 if was == "straying" else 4))
    old, new = night(3, noise(3), on([199], bar=reading))
    assert told([old, new], "state") == ["ongoing", "opened"]
    assert new["title"].startswith("d199 has ")
    night(4, noise(4), on([199], bar=4))
    assert told(night(5, noise(5), on([199], bar=4.15)), "problem_id") == [old["problem_id"]]


def test_a_lone_reading_that_grows_keeps_its_problem(night):
    night(1, on([1], bar=4.12))
    assert told(night(2, on([1], bar=9)), "state") == ["ongoing"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({n: {"link": f"odd{n}"} for n in range(30)}, {"link": "down"}),
        (on(range(30), link="slow"), {"link": "down"}),
        (on(range(30), bar=8), {"bar": 0}),
    ],
)
@pytest.mark.sample(1)
def test_ten_devices_with_one_new_value_are_another_problem(night, old, new):
    night(1, old)
    problems = night(2, old, on(range(100, 110), **new), {31: old[0]})
    assert told(problems, "state", "devices") == [("ongoing", 31), ("opened", 10)]


def test_the_same_fault_at_another_site_a_month_on(night):
    first, second = on(range(20), link="down"), on(range(40, 60), link="down")
    night(1, first)
    night(30, first)
    assert told(night(31, first, second), "state", "label_values") == [
        ("ongoing", ["s0"]),
        ("opened", ["s2"]),
    ]


def test_a_missed_device_keeps_its_problem_open_until_it_is_gone(night):
    fault, absent = on([1], link="down"), {1: None}
    (problem,) = night(1, fault)
    assert told(night(2, absent), "state", "devices", "missed") == [("ongoing", 1, 1)]
    (closed,) = night(32, absent)
    assert told([closed], "state", "ended_by") == [("closed", None)]
    assert "repair" not in closed["title"]
    assert night(50, absent) == []
    assert told(night(51, fault), "problem_id", "state", "joined") == [
        (problem["problem_id"], "reopened", 1)
    ]


def test_how_a_problem_began_and_ended(night):
    night(1, on([1], bar=4.05))
    strict = {"tolerances": [{"field": "/bar", "tolerance_abs": 0.01}]}
    assert told(night(2, on([1], bar=4.05), rules=strict), "cause") == ["rules"]
    ended, _ = night(3, on([1], bar=4.05), on([2], link="down"))
    assert told([ended], "ended_by", "title") == [
        ("rules", "The drift of d1 at /bar, since 03-02, was ended by the rules.")
    ]
    (met,) = night(4, on([2], link="down"), targets=on([2], link="down"))
    assert told([met], "ended_by", "title") == [
        ("target", "The drift of d2 at /link, since 03-03, ended as the target moved to meet it.")
    ]


def test_a_lone_reading_far_out_of_its_bounds_is_not_buried(night):
    wide = [on(range(20 * n, 20 * n + 15 + n), **{path: "x"}) for n, path in enumerate(SETTINGS)]
    rules = {"expect": [{"field": "/bar", "min": 3.5, "max": 4.5}]}
    problems = night(1, *wide, on([199], bar=9.5), rules=rules)
    first = [problem["paths"] for problem in problems if problem["urgency"] <= 2]
    assert first == [["/s7"], ["/bar"]]


def test_among_problems_of_one_device_each_the_extreme_one_is_first(night):
    lone = [on([number], **{path: "x"}) for number, path in enumerate(SETTINGS)]
    problems = night(1, *lone, on([199], bar=9.5))
    assert [problem["paths"] for problem in problems if problem["urgency"] == 1] == [["/bar"]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sample(1)
def test_labels_explain_a_fault_of_several_sites_and_none_by_chance(run, seed):
    rng = random.Random(seed)
    sites = sorted(f"s{number}" for number in rng.sample(range(30), 5))
    chances = {f"noise{n}": chance for n, chance in enumerate([0.002, 0.01, 0.1, 0.4, 0.9])}
    records = []
    for number in range(3000):
        labels = {"site": f"s{number % 30}", "rack": f"r{number % 300}", "serial": number}
        own = chances | {"change": 0.7 if labels["site"] in sites else 0}
        observed = {path: int(rng.random() < chance) for path, chance in own.items()}
        records.append(pair(number, dict.fromkeys(own, 0), observed, **labels))
    run(records, labels={name: f"/{name}" for name in labels})
    with pipeline.open_report("report") as db:
        explained = "SELECT paths, label, label_values FROM problems WHERE label IS NOT NULL"
        assert db.sql(explained).fetchall() == [(["/change"], "site", sites)]


@pytest.mark.parametrize("day", [2, 20], ids=["strays of last night", "old strays"])
def test_a_change_is_not_torn_by_strays_that_have_one_of_its_values(night, day):
    strays = {190 + number: {name: "bad"} for number, name in enumerate(list(SETTINGS)[:5])}
    night(1, strays)
    *old, new = night(day, strays, on(range(100), **BAD))
    assert told(old, "state", "devices") == [("ongoing", 1)] * 5
    assert told([new], "state", "devices", "paths", "urgency") == [("opened", 100, PATHS, 1)]


@pytest.mark.parametrize("others_tonight", [0, 2, 12])
def test_a_replaced_disk_is_one_new_problem_beside_an_old_one(night, others_tonight):
    def odd(numbers):
        return {number: {"firmware": f"odd{number}"} for number in numbers}

    night(1, odd(range(20)))
    disk = on([199], firmware="9", model="M2", serial="B")
    old, new = night(2, odd(range(20 + others_tonight)), disk)
    assert told([old], "devices", "paths") == [(20 + others_tonight, ["/firmware"])]
    assert told([new], "devices", "paths") == [(1, ["/firmware", "/model", "/serial"])]


def test_random_values_are_one_problem_though_ten_share_some_or_a_stray_has_one(night):
    night(1, on([199], link="v0"))
    problems = night(2, on([199], link="v0"), {n: {"link": f"v{n % 15}"} for n in range(180)})
    assert told(problems, "state", "devices") == [("ongoing", 1), ("opened", 180)]


def test_another_value_at_each_of_several_large_sites_is_several_problems(night):
    problems = night(1, {number: {"link": f"v{number // 20}"} for number in range(80)})
    assert sorted(told(problems, "label_values")) == [["s0"], ["s1"], ["s2"], ["s3"]]


def test_two_small_faults_on_one_device_are_one_problem(night):
    assert told(night(1, on([1], link="down", fw="0.9")), "paths") == [["/fw", "/link"]]


@pytest.mark.parametrize(
    ("target", "observed", "rules", "ending"),
    [
        (1, 0, {"default_tolerance_ratio": 0.02}, "earlier."),
        (1, 0, {}, "earlier."),
        (
            1,
            0,
            {"tolerances": [{"field": "/v", "tolerance_abs": 0.1}]},
            "10 times what is allowed.",
        ),
        (1.0, 0.0, {"default_tolerance_ratio": 0.02}, "50 times what is allowed."),
        (1, 0, {"expect": [{"field": "/v", "min": 1}]}, "the worst is a, 1 under."),
    ],
)
def test_a_whole_number_with_no_tolerance_of_its_own_is_a_setting(
    run, target, observed, rules, ending
):
    run([pair(name, {"v": target}, {"v": observed}) for name in "ab"], rules=rules)
    ((title,),) = query("SELECT title FROM problems")
    assert title.endswith(ending)


MODULE = {"gb": 16, "mhz": 2666, "chip": {"kind": "ddr4", "rank": 2}}


@pytest.mark.parametrize("only_deviations", [False, True])
@pytest.mark.parametrize(
    ("memory", "words"),
    [
        ({"a2": MODULE}, "a lacks /memory/a3, since"),
        ({"a2": MODULE, "a3": {"gb": 16}}, "a lacks /memory/a3/chip, and differs at 1 more path,"),
        ({"a2": MODULE, "a3": {"chip": MODULE["chip"]}}, "a lacks /memory/a3/gb, and differs at 1"),
        ({"a2": MODULE, "a3": MODULE, "a4": MODULE}, "a has an unexpected /memory/a4, since"),
        ({}, "a lacks /memory, since"),
    ],
)
def test_what_is_all_missing_or_unexpected_is_named_once(run, memory, words, only_deviations):
    target = {"up": 1, "memory": {"a2": MODULE, "a3": MODULE}}
    run([pair("a", target, target | {"memory": memory})], only_deviations=only_deviations)
    ((title,),) = query("SELECT title FROM problems")
    assert title.startswith(words)


def test_a_missing_element_keeps_its_name_through_silence_until_it_is_back(cli, run):
    """Another device's element has more in it, and that of the third has a secret for a name."""
    disks = [{"id": "sda", "gb": 1}, {"id": "sdb", "gb": 1}]
    rules = {"arrays": [{"field": "/disks", "key": "id"}, {"field": "/keys", "key": "token"}]}
    other = {"disks": [disks[0], disks[1] | {"wear": 0}], "keys": [{"token": "S3CRET", "on": 1}]}
    titles = []
    for day, observed in enumerate([{"disks": disks[:1]}, {}, {"disks": disks}], start=1):
        records = [pair("a", {"disks": disks}, observed, site="x")]
        records += [pair("b", other, other | {"keys": []}, site="y")]
        run(records, rules=rules, labels={"site": "/site"}, day=day)
        (problem,) = cli("problems", "report", "--where", "site=x", "--format", "json").json
        titles.append(problem["title"].partition(",")[0])
    assert titles == ["a lacks /disks/sdb"] * 2 + ["The drift of a at /disks/sdb"]
    assert "b lacks /keys/~#1, since" in cli("summary", "report").out


def test_a_missing_element_is_one_problem_whatever_it_had_in_it_and_comes_back_as_one(run):
    """Half of the modules have one more leaf. That of `d0` was wrong before it went."""

    def records(day):
        for number in range(40):
            target = {"up": 1, "a3": MODULE | ({"ecc": True} if number % 2 else {})}
            slow = {"a3": MODULE | {"mhz": 1}} if (number, day) == (0, 1) else {}
            yield pair(f"d{number}", target, {"up": 1} if day in (2, 4) else target | slow)

    for day in (1, 2, 3, 4):
        run(records(day), day=day)
    assert query("SELECT day(run_date), day(opened), state, devices FROM problems") == [
        (1, 1, "opened", 1),
        (2, 1, "closed", 0),
        (2, 2, "opened", 40),
        (3, 2, "closed", 0),
        (4, 2, "reopened", 40),
    ]


def test_peers_have_a_missing_object_and_not_the_value_of_one_of_its_leaves(run):
    devices = [
        {"doc_id": n, "a": 1, "b": 1, "c": 1} | ({"m": {"x": 1, "y": 2}} if n else {})
        for n in range(9)
    ]
    run(observed=write_lines("o.jsonl", devices), peers=True)
    ((title,),) = query("SELECT title FROM problems")
    assert title.startswith("0 lacks /m (8 of its 9 peers have it)")


def test_the_order(run):
    """Each path is named after its problem. The two `new` ones begin on the second night."""
    devices = {"wide": 40, "wider": 50, "noise": 80, "strays": 9, "critical": 1, "far": 1}
    devices |= {"farther": 1, "part": 1, "new": 1, "new_minor": 30}
    wrong = {"noise": 10.3, "far": 20.5, "farther": 90.5, "part": {}}
    target = dict.fromkeys(devices, 10) | {"part": {"x": 1, "y": 1}}
    rules = {"default_tolerance_ratio": 0.02}
    rules |= {"critical_fields": ["/critical"], "minor_fields": ["/new_minor"]}
    for day in (1, 2):
        records = (
            pair(
                f"{name}{n}",
                target,
                target | ({} if "new" in name and day == 1 else {name: wrong.get(name, 0)}),
            )
            for name, count in devices.items()
            for n in range(count)
        )
        run(records, rules=rules, day=day)
    ranked = query("SELECT urgency, paths[1] FROM problems WHERE day(run_date) = 2")
    assert [path.split("/")[1] for _, path in ranked] == [
        *("critical", "new", "wider", "farther", "part", "wide", "far", "noise", "strays"),
        "new_minor",
    ]


def test_under_where_a_title_has_the_dates_of_the_chosen_devices(cli, night):
    night(1, on(range(3), link="down"))
    night(2, on(range(3), link="down"), targets=on(range(3), fw="2.5"))
    night(3, on([0, 1, 2, 20], link="down"), targets=on([0, 1, 2, 20], fw="2.5"))
    for site, dates in {
        "s0": ["since 03-01 or earlier.", "on 03-02:"],
        "s1": ["since 03-03.", "on 03-03:"],
    }.items():
        summary = cli("summary", "report", "--where", f"site={site}").out
        assert [words for words in dates if words not in summary] == []
