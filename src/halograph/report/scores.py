"""A summary's scores in words, for a command's last lines and for the report."""

from typing import Any

_LACKS = {"class": "one class", "multilabel": "no label", "regression": "one node"}


def figures_of(summary: dict[str, Any], split: str) -> dict[str, float | None]:
    """Those of a scored split, the metric first."""
    figures = {summary["metric"]: summary[split]} | summary["splits"][split]
    return {k: v for k, v in figures.items() if k not in ("nodes", "edges", "loss")}


def shown(figure: float | None) -> str:
    return "undefined" if figure is None else f"{figure:#.4g}"


def remarks(summary: dict[str, Any]) -> list[str]:
    """What a reader must know to judge the scores. Older summaries lack the fields for most."""
    metric, labels, said = summary["metric"], summary.get("labels") or {}, []
    if labels.get("class_weights"):
        said.append(
            "Rare classes weigh more in the loss and in the predictions, but not in the "
            "probabilities. --class-weight none lets all nodes count alike."
        )
    if metric == "average_precision" and (positive := labels.get("positive")) is not None:
        name = labels["values"][positive] if labels["values"] else positive
        said.append(f"The average precision is that of the class {name!r}.")
    for name, split in summary["splits"].items():
        if "loss" in split and summary[name] is None:
            why = _LACKS.get(labels.get("kind", ""), "too little to score")
            then = " So the loss chose the epoch." * (name == "valid")
            said.append(f"The {name} split has {why}, which leaves its {metric} undefined.{then}")
    if summary.get("beats_baselines") is False:
        name, best = max(summary["baselines"].items(), key=lambda pair: pair[1])
        why = f"its test {metric} is {shown(summary['test'])} against {shown(best)}"
        if summary["test"] > best:
            why += f", and on this test set chance alone can give a lead of {summary['noise']:.2g}"
        said.append(f"This run does not beat the trivial baseline '{name}': {why}.")
    return said
