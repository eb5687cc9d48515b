"""Halograph's measurements relative to its baselines'."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.suites import Contender


def compare(contenders: list[Contender], results: dict[str, dict]) -> list[dict]:
    """For one row. A speed-up is a ratio of medians; memory is a share of the baseline's peak."""
    return [
        {
            "contender": ours.name,
            "baseline": base.name,
            "speedup": results[base.name]["median"] / results[ours.name]["median"],
            "memory": results[ours.name]["peak_bytes"] / results[base.name]["peak_bytes"],
        }
        for ours in contenders
        for base in contenders
        if base.baseline and not ours.baseline
    ]


def geometric_means(rows: list[dict]) -> list[dict]:
    """For each pair, over a suite's rows."""
    by_pair = defaultdict(list)
    for row in rows:
        for ratio in row["ratios"]:
            by_pair[ratio["contender"], ratio["baseline"]].append(ratio)
    return [
        {
            "contender": contender,
            "baseline": baseline,
            **{key: geometric_mean(r[key] for r in ratios) for key in ("speedup", "memory")},
        }
        for (contender, baseline), ratios in by_pair.items()
    ]
