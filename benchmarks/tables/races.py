"""`halograph embed` on public graphs: `python -m benchmarks.tables.races DATA RACE`."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier

ONE_THREAD = os.environ | dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


def embed(graph: Path, out: Path, options: str) -> list[float]:
    """The seconds of each epoch."""
    command = [sys.executable, "-m", "halograph", "embed", graph, "--out", out, "--npy"]
    subprocess.run([*command, *options.split()], check=True, stdout=subprocess.DEVNULL)
    return [
        json.loads(line)["seconds"] for line in (out / "metrics.jsonl").read_text().splitlines()
    ]


def peer(python: str, *arguments: object) -> float:
    command = [python, Path(__file__).with_name("peers.py"), *map(str, arguments)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=ONE_THREAD).stdout
    return float(printed.split()[-1])


def biggraph(data: Path, work: Path, python: str) -> dict:
    triples = data / "wn18rr/train.txt"
    options = "--dim 200 --batch-size 1000 --negatives 100 --regularization 0 --threads 1"
    ours = min(embed(triples.parent, work / "run", f"{options} --epochs 4 --eval-every 4"))
    theirs, count = (
        peer(python, "biggraph", triples, work, 4),
        len(triples.read_text().splitlines()),
    )
    return {"halograph triples/s": count / ours, "biggraph triples/s": count / theirs}


def gensim(data: Path, work: Path, python: str) -> dict:
    edges, labels = (data / f"lastfm-asia/lastfm_asia_{name}.csv" for name in ("edges", "target"))
    ends, labels = (np.loadtxt(path, int, delimiter=",", skiprows=1).T for path in (edges, labels))
    np.save(work / "edges.npy", np.hstack([ends, ends[::-1]]))
    ours = sum(embed(edges, work / "run", "--model deepwalk --threads 1"))
    result = {
        "halograph s": ours,
        "gensim s": peer(python, "gensim", work / "edges.npy", work / "g.npy"),
    }
    y = np.eye(labels[1].max() + 1, dtype=bool)[labels[1]]
    for name, path in (("halograph", "run/embeddings.npy"), ("gensim", "g.npy")):
        result[f"{name} accuracy"] = classify(np.load(work / path), y, "micro")
    return result


def blogcatalog(data: Path, work: Path, _: str) -> dict:
    options = "--model node2vec --walk-length 80 --window 10 --p 0.25 --q 0.25"
    seconds = sum(embed(data / "blogcatalog/edges.csv", work / "run", options))
    nodes, groups = np.loadtxt(data / "blogcatalog/group-edges.csv", int, delimiter=",").T - 1
    y = np.zeros((nodes.max() + 1, groups.max() + 1), bool)
    y[nodes, groups] = True
    return {"s": seconds, "macro-F1": classify(np.load(work / "run/embeddings.npy"), y, "macro")}


def classify(x: np.ndarray, y: np.ndarray, average: str) -> float:
    """Logistic regression on half the nodes, over five splits. Each node of the other half gets
    as many labels as it has."""
    scores = []
    for seed in range(5):
        known, rest = np.array_split(np.random.default_rng(seed).permutation(len(x)), 2)
        model = OneVsRestClassifier(LogisticRegression(max_iter=500)).fit(x[known], y[known])
        ranks = (-model.decision_function(x[rest])).argsort(1).argsort(1)
        scores.append(f1_score(y[rest], ranks < y[rest].sum(1, keepdims=True), average=average))
    return statistics.mean(scores)


def main() -> None:
    races = {race.__name__: race for race in (biggraph, gensim, blogcatalog)}
    parser = argparse.ArgumentParser("python -m benchmarks.tables.races", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with a folder for each graph")
    parser.add_argument("race", choices=races)
    parser.add_argument("--peer-python", help="an interpreter that has the peer")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as work:
            rounds.append(races[args.race](args.data, Path(work), args.peer_python))
    for name in rounds[0]:
        each = [result[name] for result in rounds]
        print(f"{name}: {statistics.median(each):.5g} ({', '.join(f'{x:.4g}' for x in each)})")


if __name__ == "__main__":
    main()
