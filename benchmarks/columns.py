"""What node columns are worth, and what they cost: `python -m benchmarks.columns DATA imdb`."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

import halograph as hg
from halograph.runs.settings import Settings
from halograph.tasks.train import train

TEXT = ["movie_title", "plot_keywords"]


def imdb(data: Path, work: Path, seeds: int) -> None:
    """Test micro-F1 on the movies' genres, with default settings."""
    movies = pq.read_table(data / "imdb/nodes_movie.parquet")
    print("| Edges to | Columns | Mean | Each seed |\n|---|---|---|---|")
    for name in ("director", "actor", "keyword"):
        edges = pq.read_table(data / f"imdb/edges_movie_{name}.parquet")
        for columns, table in {"all": movies, "without text": movies.drop_columns(TEXT)}.items():
            with contextlib.redirect_stdout(io.StringIO()):
                hg.build(work / "store", edges, nodes=table, label="labels", overwrite=True)
                runs = [
                    train(
                        work / "store", Settings(seed=seed), Path(tempfile.mkdtemp(dir=work), "r")
                    )
                    for seed in range(seeds)
                ]
            _report(name, columns, [run["test"] for run in runs])
    for columns, words in {"without text": False, "all": True}.items():
        _report("gradient boosting", columns, [_boosted(movies, s, words) for s in range(seeds)])


def _boosted(movies: pa.Table, seed: int, words: bool) -> float:
    """scikit-learn's defaults. With `words`, it also gets the 2,000 commonest as counts."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.metrics import f1_score

    frame = movies.filter(movies["labels"].is_valid()).to_pandas()
    y, trains, tests = (
        np.stack(frame["labels"]),
        frame["split"] == "train",
        frame["split"] == "test",
    )
    x = frame.drop(columns=["id", "labels", "split", *TEXT])
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    if words:
        text = frame[TEXT].fillna("").agg(" ".join, axis=1)
        counts = CountVectorizer(max_features=2000).fit_transform(text).toarray()
        x = x.join(pd.DataFrame(counts).add_prefix("word_"))
    model = HistGradientBoostingClassifier(random_state=seed)
    found = [model.fit(x[trains], genre[trains]).predict(x[tests]) for genre in y.T]
    return float(f1_score(y[tests], np.transpose(found), average="micro"))


def _report(model: str, columns: str, scores: list[float]) -> None:
    each = ", ".join(f"{score:.3f}" for score in scores)
    print(f"| {model} | {columns} | {statistics.mean(scores):.3f} | {each} |", flush=True)


def wide(work: Path, rounds: int, rows: int = 20_000) -> None:
    """Importing a text file of 1,000 columns against one of 100, in turns, in one process."""
    random, seconds = np.random.default_rng(0), {100: [], 1000: []}
    edges = pa.table({"source": np.arange(rows), "target": random.integers(rows, size=rows)})
    for width in seconds:
        values = {f"c{i}": random.normal(size=rows).round(3) for i in range(width)}
        table = pa.table({"id": np.arange(rows), "label": random.integers(3, size=rows), **values})
        csv.write_csv(table, work / f"{width}.csv")
    for _ in range(rounds + 1):
        for width, times in seconds.items():
            start = time.perf_counter()
            hg.build(work / "s", edges, nodes=work / f"{width}.csv", label="label", overwrite=True)
            times.append(time.perf_counter() - start)
    narrow, broad = (statistics.median(times[1:]) for times in seconds.values())
    print(f"100 columns: {narrow:.2f} s; 1,000: {broad:.2f} s; ratio {broad / narrow:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.columns", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the folder `imdb`")
    parser.add_argument("experiment", choices=["imdb", "wide"])
    parser.add_argument("--rounds", type=int, default=3, help="seeds, or turns")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if args.experiment == "imdb":
            imdb(args.data, Path(work), args.rounds)
        else:
            wide(Path(work), args.rounds)


if __name__ == "__main__":
    main()
