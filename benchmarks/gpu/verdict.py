"""The last lines of the output: the tests, the speed-ups beside their aims, and what is missing."""

from benchmarks.ratios import geometric_means
from benchmarks.suites import Suite

PRODUCT_AIM, EPOCH_AIM = 1.3, 1.5


def left_out(record: dict, suites: dict[str, Suite], graphs: list[str]) -> list[str]:
    planned = [(name, g, row.name) for g in graphs for name, s in suites.items() for row in s.rows]
    done = {
        (name, r["graph"], r["name"]) for name, s in record["suites"].items() for r in s["rows"]
    }
    return [" ".join(row) for row in planned if row not in done]


def render(record: dict, graphs: list[str]) -> str:
    tests, epochs = record["tests"], record["suites"]["epoch"]["rows"]
    lines = [] if record["device"] == "cuda" else ["A rehearsal: nothing here ran on a GPU."]
    lines.append(f"Tests {tests['outcome']}. {tests['summary']}".strip())
    lines += _means("Product", record["suites"]["product"]["rows"], PRODUCT_AIM)
    for model in dict.fromkeys(row["name"] for row in epochs):
        lines += _means(f"Epoch of {model}", [r for r in epochs if r["name"] == model], EPOCH_AIM)
    lines += record["problems"]
    lines.append(f"Left out: {', '.join(record['left_out']) or 'nothing'}.")
    lines.append(f"Graphs: {', '.join(graphs)}. The run took {record['seconds']:.0f} s.")
    return "\n".join(["## Summary", "", *(f"- {line}" for line in lines)])


def _means(title: str, rows: list[dict], aim: float) -> list[str]:
    return [
        f"{title}, {mean['contender']} against {mean['baseline']}: {mean['speedup']:.2f}x "
        f"(geometric mean of {mean['rows']} rows; the aim is {aim}x)"
        for mean in geometric_means(rows)
        if mean["baseline"].startswith("best ")
    ]
