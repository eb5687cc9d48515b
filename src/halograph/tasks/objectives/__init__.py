"""Choosing the loss, the metric and the predictions for a kind of label."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.runs.summary import LabelSummary
from halograph.store.labels import Labels
from halograph.tasks.objectives.classes import Classes, has_rare
from halograph.tasks.objectives.multilabel import MultipleLabels
from halograph.tasks.objectives.objective import Objective, global_counts, global_mean
from halograph.tasks.objectives.regression import Regression


def choose_objective(
    labels: Labels,
    values: pa.Array | None,
    train_y: Tensor,
    metric: str | None = None,
    class_weight: str | None = None,
) -> Objective:
    """Collective. `values` are the labels as the user wrote them."""
    _check_options(labels, metric, class_weight)
    if labels.kind == "regression":
        return Regression(train_y, metric or "r2")
    if labels.kind == "multilabel":
        shares, weights = global_mean(train_y > 0), None
        if class_weight == "balanced":
            weights = torch.where((shares > 0) & (shares < 1), (1 - shares) / shares, 1)
        all_have_one = not group.all_reduce_any(not (train_y > 0).any(1).all())
        return MultipleLabels(
            values, metric or "micro_f1", shares.cpu().numpy(), weights, all_have_one
        )
    counts, weights = global_counts(train_y, labels.width), None
    # Who asks for accuracy, or for no weights, wants every node to count alike.
    minds_rare = has_rare(counts) and metric != "accuracy" and class_weight != "none"
    if minds_rare or class_weight == "balanced":
        even = counts.sum() / np.count_nonzero(counts)
        weights = torch.from_numpy(even / np.where(counts, counts, even)).to(train_y.device)
    for_rare = "average_precision" if labels.width == 2 else "macro_f1"
    return Classes(values, metric or (for_rare if minds_rare else "accuracy"), counts, weights)


def of_run(labels: LabelSummary) -> Objective:
    """What gives the `columns` of a finished run's model, from its summary's `labels`."""
    if labels["kind"] == "regression":
        return Regression(None)
    values = None if labels["values"] is None else pa.array(labels["values"])
    given = labels.get("class_weights")
    weights = None if given is None else torch.from_numpy(np.array(given))
    if labels["kind"] == "class":
        return Classes(values, weights=weights)
    return MultipleLabels(values, weights=weights, at_least_one=labels.get("at_least_one", False))


def _check_options(labels: Labels, metric: str | None, class_weight: str | None) -> None:
    classes, is_regression = labels.width * (labels.kind == "class"), labels.kind == "regression"
    is_of_numbers, has_several = metric in ("r2", "mae"), labels.kind == "multilabel"
    for option, is_unfit, needs in (
        (f"--metric {metric}", metric == "roc_auc" and classes != 2, "two classes"),
        (f"--metric {metric}", metric == "accuracy" and not classes, "classes"),
        (f"--metric {metric}", metric and is_regression and not is_of_numbers, "classes"),
        (f"--metric {metric}", is_of_numbers and not is_regression, "quantities"),
        (f"--metric {metric}", metric == "micro_f1" and not has_several, "several classes a node"),
        ("--class-weight balanced", class_weight == "balanced" and is_regression, "classes"),
    ):
        if is_unfit:
            raise HalographError(f"{option} needs labels of {needs}. Leave it out.")
