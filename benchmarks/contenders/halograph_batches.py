"""Halograph's loader alone, and the built-in sage on it."""

import torch

import halograph as hg
from benchmarks.contenders.job import Job
from benchmarks.contenders.training import (
    BATCH_SIZE,
    DROPOUT,
    LEARNING_RATE,
    NUM_NEIGHBORS,
    WIDTH,
    seeds,
)
from halograph.runs.settings import Settings
from halograph.sampling.loaders import InPlaceLoader
from halograph.tasks.node import sampled_epoch
from halograph.tasks.objectives import Classes
from halograph.tasks.recipe import make_model, model_arguments

OPTIONS = {"num_neighbors": NUM_NEIGHBORS, "batch_size": BATCH_SIZE, "shuffle": True}


class WithoutFeatures(hg.NeighborLoader):
    _gathers = False


class Sampling(Job):
    def __init__(self, inputs: dict, device: str, batches: int | None) -> None:
        graph = hg.open(inputs["store"])
        self.loader = WithoutFeatures(graph, input_nodes=seeds(inputs, batches), **OPTIONS)

    def step(self) -> None:
        for _ in self.loader:
            pass


class Sage(Job):
    def __init__(self, inputs: dict, device: str, batches: int | None) -> None:
        graph = hg.open(inputs["store"])
        loader = InPlaceLoader(graph, input_nodes=seeds(inputs, batches), **OPTIONS)
        settings = Settings(
            model="sage", layers=3, hidden=WIDTH, dropout=DROPOUT, lr=LEARNING_RATE, weight_decay=0
        )
        arguments = model_arguments(settings, graph.num_features, graph.num_classes)
        model = make_model(arguments, settings, torch.float32)
        self.step = sampled_epoch(model, loader, Classes(None), settings)
