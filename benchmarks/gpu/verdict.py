"""The last lines of the output: each stage's result beside its aim, and what is missing."""

from statistics import geometric_mean, mean

from benchmarks.ratios import geometric_means

CORA_AIM, PRODUCT_AIM, EPOCH_AIM = 81, 1.3, 2
NAMED_FAILURES = 10


def render(record: dict) -> str:
    lines = [] if record["device"] == "cuda" else ["A rehearsal: nothing here ran on a GPU."]
    lines += [of_training("demo", *row) for row in record["demo"].items()]
    if record["tests"]:
        lines.append(of_tests(record["tests"]))
    if "cora" in record["stages"]:
        lines += _cora(record)
    rows = {name: suite["rows"] for name, suite in record["suites"].items()}
    products, epochs = rows.get("product", []), rows.get("epoch", [])
    lines += _means("product", products, PRODUCT_AIM) + _floor(products)
    for model in dict.fromkeys(row["name"] for row in epochs):
        lines += _means(f"epoch {model}", [r for r in epochs if r["name"] == model], EPOCH_AIM)
    lines += [
        f"{suite} {row['graph']} {row['name']} is without {name}: {reason}"
        for suite in rows
        for row in rows[suite]
        for name, reason in row["failed"].items()
    ]
    lines += record["problems"]
    if record["left_out"]:
        lines.append(f"Left out: {', '.join(record['left_out'])}.")
    lines.append(f"Stages: {', '.join(record['stages'])}. Written after {record['seconds']:.0f} s.")
    return "\n".join([f"## Verdict: {record['card']['name']}", "", *(f"- {x}" for x in lines)])


def of_training(stage: str, row: str, result: dict) -> str:
    if "failed" in result:
        return f"{stage} {row} failed: {result['failed']}"
    line = f"{stage} {row}: test accuracy {result['accuracy']:.1f}, in {result['seconds']:.0f} s"
    return ". Warning: ".join([line, *result["warnings"]])


def of_tests(tests: dict) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tests["counts"].items())
    line = f"tests {tests['outcome']}: {counts or 'none ended, see tests.log'}"
    if first := tests["failures"][:NAMED_FAILURES]:
        line += f". The first failures: {', '.join(first)}"
    return line


def _cora(record: dict) -> list[str]:
    runs = record["cora"]
    if not runs and "cora seed-0" not in record["left_out"]:
        return ["cora is left out: --data names no folder that has it."]
    lines = [
        of_training("cora", row, r) for row, r in runs.items() if "failed" in r or r["warnings"]
    ]
    if scores := [result["accuracy"] for result in runs.values() if "accuracy" in result]:
        each = ", ".join(f"{score:.1f}" for score in scores)
        lines.append(
            f"cora: test accuracy {mean(scores):.1f} (mean of {each}; the aim is {CORA_AIM})"
        )
    return lines


def _means(title: str, rows: list[dict], aim: float) -> list[str]:
    graphs = ", ".join(dict.fromkeys(row["graph"] for row in rows))
    return [
        f"{title}, {m['contender']} against {m['baseline']}: {m['speedup']:.2f}x "
        f"(geometric mean of {m['rows']} of the {len(rows)} rows on {graphs}; the aim is {aim}x)"
        for m in geometric_means(rows)
        if m["baseline"].startswith("best ")
    ]


def _floor(rows: list[dict]) -> list[str]:
    ours = [row for row in rows if "halograph" in row["results"]]
    if not ours:
        return []
    times = geometric_mean(
        r["results"]["halograph"]["median"] / r["floor"]["seconds"] for r in ours
    )
    return [f"product, halograph takes {times:.2f} times the bandwidth floor (geometric mean)"]
