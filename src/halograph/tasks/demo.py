"""A synthetic graph to try Halograph on."""

from pathlib import Path

import numpy as np

from halograph.importing.build import build

NUM_NODES = 5_000
NUM_FEATURES = 32
CLASSES = ("amber", "blue", "green", "red", "violet")
LINKS_PER_NODE = 5
WITHIN_COMMUNITY = 0.7


def build_demo(path: Path) -> None:
    """Planted communities with noisy features: a model needs the edges to tell them apart well."""
    random = np.random.default_rng(0)
    community = np.arange(NUM_NODES) % len(CLASSES)
    source = np.repeat(np.arange(NUM_NODES), LINKS_PER_NODE)
    anyone = random.integers(NUM_NODES, size=len(source))
    fellow = anyone - community[anyone] + community[source]
    target = np.where(random.random(len(source)) < WITHIN_COMMUNITY, fellow, anyone)
    centres = 0.2 * random.standard_normal((len(CLASSES), NUM_FEATURES))
    x = centres[community] + random.standard_normal((NUM_NODES, NUM_FEATURES))
    build(
        path,
        np.concatenate([[source, target], [target, source]], axis=1),
        ids=[f"node-{index}" for index in range(NUM_NODES)],
        x=x.astype(np.float32),
        y=np.array(CLASSES)[community],
    )
