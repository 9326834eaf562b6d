"""One round of `make soak`, with nothing timed, and the verdicts that only the long run gives."""

import sys

import pytest

from tests.soak.report import describe, failures
from tests.soak.rounds import Findings, soak


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc and glibc's statistics")
def test_every_call_ends_and_every_slot_returns(monkeypatch):
    monkeypatch.setenv("SLOTLINE_DEVICE", "cpu")
    findings = soak(rounds=1, seed=1, clients=1, calls=1000)
    assert findings.faults == []
    assert findings.endings.total() == 1000
    assert findings.endings.keys() >= {
        ("unary", "LENGTH"),
        ("stream", "LENGTH"),
        ("abort", "ABORTED"),
        ("cancel", "CANCELLED"),
        ("deadline", "DEADLINE_EXCEEDED"),
        ("drop", "UNAVAILABLE"),
        ("keyless", "UNAUTHENTICATED"),
        ("oversized", "INVALID_ARGUMENT"),
        ("http_unary", "200"),
        ("http_stream", "200"),
        ("http_keyless", "401"),
        ("http_oversized", "413"),
        ("bad", "INVALID_ARGUMENT"),
    }


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"live_mib": [300, 400, 402, 404]}, ["Live memory grew by more than 2 MiB"]),
        ({"live_mib": [300, 300, 400, 409, 400, 400, 409, 408]}, []),
        ({"resident_mib": [369, 369, 380, 391]}, []),
        ({"resident_mib": [300, 400, 450, 500]}, ["Resident memory grew by more than 64 MiB"]),
        ({"gpu_mib": [900, 900, 900, 920]}, ["GPU memory grew by more than 5 MiB"]),
        ({"health_seconds": [0.001] * 98 + [0.1] * 2}, ["Health's p99 is not under 100 ms"]),
        ({"faults": ["1 unary calls: never ended"], "live_mib": [300]}, ["1 unary calls: never ended"]),
    ],
)
def test_the_verdict(changes, expected):
    good = {"live_mib": [300, 400, 401, 401], "health_seconds": [0.001] * 99 + [0.5]}
    findings = Findings(flood_health_seconds=[0.5], **good | changes)
    assert failures(findings) == expected
    assert ("Every call ended" in describe(findings)) == ("faults" not in changes)
