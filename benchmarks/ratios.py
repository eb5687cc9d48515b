"""Halograph's measurements relative to its baselines'."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.suites import Contender


def compare(contenders: list[Contender], results: dict[str, dict]) -> list[dict]:
    """For one row. A speed-up is a ratio of medians; memory is a share of the baseline's peak."""
    finished = [c for c in contenders if c.baseline and c.name in results]
    baselines = {c.name: results[c.name] for c in finished}
    for family in dict.fromkeys(c.family for c in finished if c.family):
        members = [results[c.name] for c in finished if c.family == family]
        baselines[f"best {family}"] = min(members, key=lambda result: result["median"])
    return [
        {
            "contender": ours.name,
            "baseline": name,
            "speedup": base["median"] / results[ours.name]["median"],
            "memory": peak(results[ours.name]) / peak(base),
        }
        for ours in contenders
        if not ours.baseline and ours.name in results
        for name, base in baselines.items()
    ]


def peak(result: dict) -> int:
    """The peak of the memory that the work is done in."""
    return result["peak_device_bytes"] or result["peak_bytes"]


def geometric_means(rows: list[dict]) -> list[dict]:
    """For each pair, over those of a suite's rows that both finished."""
    by_pair = defaultdict(list)
    for row in rows:
        for ratio in row["ratios"]:
            by_pair[ratio["contender"], ratio["baseline"]].append(ratio)
    return [
        {
            "contender": contender,
            "baseline": baseline,
            "rows": len(ratios),
            **{key: geometric_mean(r[key] for r in ratios) for key in ("speedup", "memory")},
        }
        for (contender, baseline), ratios in by_pair.items()
    ]
