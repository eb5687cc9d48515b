"""PyTorch-BigGraph and gensim, each run by an interpreter of its own on one thread.

Each prints the seconds of its training alone, as the last line.
"""

import logging
import re
import sys
import time
from pathlib import Path

import numpy as np


def biggraph(triples: str, work: str, epochs: str) -> float:
    """The quickest epoch of ComplEx, by its own log."""
    from torchbiggraph.config import parse_config
    from torchbiggraph.converters.import_from_tsv import convert_input_data
    from torchbiggraph.train import train

    relation = {"name": "all", "lhs": "all", "rhs": "all", "operator": "complex_diagonal"}
    config = parse_config(
        {
            "entity_path": work,
            "edge_paths": [f"{work}/edges"],
            "checkpoint_path": f"{work}/model",
            "entities": {"all": {"num_partitions": 1}},
            "relations": [relation],
            "dynamic_relations": True,
            "dimension": 200,
            "global_emb": False,
            "comparator": "dot",
            "loss_fn": "softmax",
            "lr": 0.1,
            "num_epochs": int(epochs),
            "batch_size": 1000,
            "num_batch_negs": 0,  # Quicker than taking the 100 from the batch.
            "num_uniform_negs": 100,
            "eval_fraction": 0,
            "workers": 1,
        }
    )
    paths = (config.entity_path, config.edge_paths, [Path(triples)])
    convert_input_data(config.entities, config.relations, *paths, 0, 2, 1, dynamic_relations=True)
    log = Path(work, "log")
    logging.basicConfig(filename=log, level=logging.INFO)
    train(config)
    return min(map(float, re.findall(r"Processed \d+ edges in ([\d.]+) s", log.read_text())))


def gensim(edges: str, out: str) -> float:
    """DeepWalk, without the time that its walks take."""
    from gensim.models import Word2Vec

    ends, rng = np.load(edges), np.random.default_rng(0)
    ends = ends[:, ends[0].argsort()]
    degree = np.bincount(ends[0])
    steps = [np.concatenate([rng.permutation(len(degree)) for _ in range(10)])]
    while len(steps) < 40:
        steps.append(
            ends[1, (degree.cumsum() - degree)[steps[-1]] + rng.integers(degree[steps[-1]])]
        )
    walks = np.stack(steps, 1).astype(str).tolist()
    options = {"vector_size": 128, "window": 5, "negative": 5, "sg": 1, "min_count": 0}
    model = Word2Vec(workers=1, **options)
    model.build_vocab(walks)
    start = time.perf_counter()
    model.train(walks, total_examples=len(walks), epochs=1)
    seconds = time.perf_counter() - start
    np.save(out, model.wv[[str(node) for node in range(len(degree))]])
    return seconds


if __name__ == "__main__":
    print({"biggraph": biggraph, "gensim": gensim}[sys.argv[1]](*sys.argv[2:]))
