"""The score of a link, from the embeddings of its two ends."""

from torch import Tensor


def pair_scores(source: Tensor, target: Tensor, *, directed: bool) -> Tensor:
    """[...], from rows [..., width]: their dot product, unless the graph is `directed`.

    Then a row's first quarter stands for the node as a source, and its second as a target. The
    rest still meets its like, so that similar nodes score high from the start.
    """
    if not directed:
        return (source * target).sum(-1)
    part = (source.size(-1) + 2) // 4
    one_way = source[..., :part] * target[..., part : 2 * part]
    return one_way.sum(-1) + (source[..., 2 * part :] * target[..., 2 * part :]).sum(-1)
