"""Describes and judges a soak's findings."""

import math

from tests.soak.callers import KINDS

_HEALTH_P99_MS = 100
# Live memory is exact. The others also hold what allocators keep, and are there for what malloc does not see.
_GROWTH_MIB = {"Live": 2, "Resident": 64, "GPU": 5}


def describe(findings):
    lines = [f"{findings.endings.total():,} calls in {findings.seconds:.1f} s on {findings.device}"]
    for kind in KINDS:
        counts = [f"{n:,} {ending}" for (of, ending), n in findings.endings.most_common() if of == kind]
        lines.append(f"  {kind:16}{', '.join(counts)}")
    usage = findings.usage
    lines.append(
        f"Whole answers had {usage['tokens']:,} new tokens, {usage['cached']:,} cached prompt tokens "
        f"and {usage['preemptions']:,} preemptions"
    )
    lines.append(f"The quiet stream: {', '.join(f'{n:,} {end}' for end, n in findings.quiet.most_common())}")
    if not findings.faults:
        lines.append("Every call ended as it may, and after every round free slots equalled the total")
    for name, waits in (("Health", findings.health_seconds), ("  in floods", findings.flood_health_seconds)):
        p50, p99, worst = (_percentile_ms(waits, share) for share in (0.5, 0.99, 1))
        lines.append(f"{name}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, worst {worst:.1f} ms, of {len(waits):,}")
    for name, sizes in _memories(findings):
        lines.append(f"{name} memory after each round, MiB: {' '.join(f'{size:.1f}' for size in sizes)}")
        if len(sizes) >= 4:
            lines.append(
                f"  from the second quarter's most to the last quarter's least: {_growth(sizes):+.1f} MiB"
            )
    return "\n".join(lines)


def failures(findings):
    if findings.faults:  # They cut the run short.
        return findings.faults
    problems = [
        f"{name} memory grew by more than {_GROWTH_MIB[name]} MiB"
        for name, sizes in _memories(findings)
        if _growth(sizes) > _GROWTH_MIB[name]
    ]
    if _percentile_ms(findings.health_seconds, 0.99) >= _HEALTH_P99_MS:
        problems.append(f"Health's p99 is not under {_HEALTH_P99_MS} ms")
    return problems


def _memories(findings):
    memories = {"Live": findings.live_mib, "Resident": findings.resident_mib, "GPU": findings.gpu_mib}
    return [(name, sizes) for name, sizes in memories.items() if sizes]


def _growth(sizes):
    """The first quarter fills caches. After it, a swing overlaps with itself, and only a rise does not."""
    quarter = len(sizes) // 4
    return min(sizes[-quarter:]) - max(sizes[quarter : 2 * quarter])


def _percentile_ms(seconds, share):
    return 1000 * sorted(seconds)[math.ceil(share * len(seconds)) - 1]
