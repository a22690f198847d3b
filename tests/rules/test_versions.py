"""`min_version` under each scheme."""

import json
import random
import shutil
import subprocess
from itertools import combinations

import polars as pl
import pytest

import pipeline
from tests.support import pair

PACKAGES = [
    *("9.18.1-2", "9.18.1-1-1ubuntu1", "9.18.1-rc1-2", "9.18.1-20240101-1", "9.18.1-1+deb12u1"),
    *("9.18.1-1-g12ab-3", "9.18.1-2~bpo11+1", "1:9.18.1-1-a", "9.18.1-2ubuntu0.1", "9.18.1-2.1"),
]
"""They look like kernel releases, and are none."""


def are_new_enough(scheme, pairs):
    """Takes pairs of the oldest version allowed and the observed one."""
    frame = pl.DataFrame(
        pair(str(number), json.dumps({"v": oldest}), json.dumps({"v": observed}))
        for number, (oldest, observed) in enumerate(pairs)
    )
    rules = {"expect": [{"field": "/v", "min_version": "target", "scheme": scheme}]}
    leaves = pipeline.compare_pairs(frame, rules)
    assert leaves["expected"].null_count() == 0
    return (~leaves["deviates"]).to_list()


def assert_in_order(scheme, *steps):
    """Each step has versions that are equal, and newer than those before."""
    ranked = [(rank, version) for rank, step in enumerate(steps) for version in step.split(" = ")]
    pairs = [one for both in combinations(ranked, 2) for one in (both, both[::-1])]
    found = are_new_enough(scheme, [(oldest, observed) for (_, oldest), (_, observed) in pairs])
    wrong = [
        (oldest, observed)
        for (oldest, observed), holds in zip(pairs, found, strict=True)
        if holds != (observed[0] >= oldest[0])
    ]
    assert wrong == []


def debian_version(rng):
    def part(signs):
        words = ["0", "00", "1", "2", "9", "10", "a", "B", "rc", "ubuntu", "~", "~~", *signs]
        return "".join(rng.choices(words, k=rng.randint(0, 3)))

    epoch = rng.choice(["", "", "", "0:", "1:"])
    revision = rng.choice(["", "-" + (part(".+") or "0")])
    return epoch + rng.choice(["1", "1.", "01", "2"]) + part(".+" + revision[:1]) + revision


@pytest.mark.skipif(not shutil.which("dpkg"), reason="needs dpkg")
def test_debian_agrees_with_dpkg():
    rng = random.Random(1)
    pairs = [(debian_version(rng), debian_version(rng)) for _ in range(500)]
    pairs += [(one, one + rng.choice(["0", "~", ".", "a", "-0", "-1"])) for one, _ in pairs[:300]]
    pairs += combinations(PACKAGES, 2)
    by_dpkg = [
        subprocess.run(["dpkg", "--compare-versions", observed, "ge", oldest]).returncode
        for oldest, observed in pairs
    ]
    found = [0 if holds else 1 for holds in are_new_enough("debian", pairs)]
    assert list(zip(pairs, found, strict=True)) == list(zip(pairs, by_dpkg, strict=True))


@pytest.mark.parametrize("scheme", [None, "debian", "rpm"])
@pytest.mark.parametrize(
    "releases",
    [
        "6.1.0-9-cloud-amd64, 6.1.0-18, 6.1.0-18-amd64 = 6.1.0-18-arm64, 6.1.0-100",
        "5.10.0-0.bpo.9-amd64, 5.10.0-0.bpo.12, 5.10.0-8-686, 5.10.0-9-686-pae, 5.10.0-21",
        "6.8.0-9-generic-64k, 6.8.0-31 = 6.8.0-31-generic = 6.8.0-31-aws, 6.8.0-1009-aws",
        "5.3.18-59.5-64kb, 5.3.18-59.37-default, 5.3.18-150300.59.9, 5.3.18-150300.59.43-azure",
        "4.18.0-80.el8.x86_64, 4.18.0-513.el8.x86_64, 4.18.0-513.5.1.el8_9.x86_64, 4.18.0-513.24",
        "4.4.0-9841-Microsoft, 4.4.0-19041, 5.15.90.1-microsoft-standard-WSL2, 5.15.153",
        "6.1.0-rpi4-rpi-v8, 6.1.0-rpi7, 6.6.20+rpt-rpi-2712, 6.6.31+rpt-rpi-v8, 6.6.51",
        "3.16-2-amd64, 3.16-10, 6.5.11-8-pve, 6.5.11-10, 6.12.9+bpo-amd64, 6.12.43+deb13-amd64",
    ],
    ids=["debian", "backports", "ubuntu", "suse", "rhel", "wsl", "raspberry-pi", "others"],
)
def test_kernel_releases_go_by_their_numbers(scheme, releases):
    assert_in_order(scheme, *releases.split(", "))


def test_only_a_suffix_that_starts_with_a_digit_departs_from_semver():
    assert_in_order(None, "1.2-9b", "1.2-10", "1.2-10a3", "1.2-rc.9", "1.2-rc.10", "1.2", "1.3-1")
    assert_in_order("semver", "1.2-10", "1.2-10a3", "1.2-9b", "1.2-rc.9", "1.2-rc.10", "1.2")


def test_rpm_has_its_documented_order():
    assert_in_order(
        "rpm",
        *("1.0~rc1~git1", "1.0~rc1", "1.0~rc1^git1", "1.0~rc2", "1.0 = 1_0 = 1..00 = 0:1.0"),
        *("1.0-1", "1.0-1.el9", "1.0-2", "1.0-10", "1.0^", "1.0^git1", "1.0^git2", "1.0^20260301"),
        *("1.0A", "1.0a = 1.0.a", "1.0aa", "1.0.0", "1.0.1", "1.5 = 1.05", "1.10", "2", "1:0.1"),
    )


def test_loose_takes_the_first_run_of_numbers():
    assert_in_order(
        "loose",
        "PX200 fw 2.4 (build 9.9)",
        "R7 = 7.0.0-beta",
        "Ubuntu 22.04.3 LTS = 22.4.3",
        "22.10",
    )


@pytest.mark.parametrize(
    ("scheme", "text"), [("debian", "v9"), ("rpm", " 9"), ("loose", "unknown"), ("semver", "1:9")]
)
def test_what_is_no_version_fails_and_is_refused_as_a_bound(run, scheme, text):
    assert are_new_enough(scheme, [("1", text)]) == [False]
    entry = {"field": "/v", "min_version": text, "scheme": scheme}
    with pytest.raises(pipeline.UsageError, match=f"no version under the scheme {scheme}"):
        run([], rules={"expect": [entry]})


@pytest.mark.parametrize(
    ("members", "observed", "warns"),
    [
        ({"min_version": "1.2-10"}, "1.2.0-9ubuntu", False),
        ({"min_version": "1.2"}, "Debian 12", True),
        ({"min_version": "target"}, "1.2", True),
        ({"min_version": "1.2-10", "scheme": "semver"}, "Debian 12", False),
        ({"min_version": "1.2", "scheme": "debian"}, "Debian 12", False),
    ],
)
def test_with_no_scheme_a_string_that_is_no_version_is_named(run, members, observed, warns):
    records = [pair("a", {"v": "Debian 12"}, {"v": observed}), pair("b", {"v": "1"}, {"v": "9"})]
    report = run(records, rules={"expect": [{"field": "/v", **members}]})
    assert ["give it a scheme" in warning for warning in report.warnings] == [True] * warns
