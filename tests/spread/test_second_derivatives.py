"""Gradients of gradients, also with a worker that has no rows."""

import torch
import torch.nn.functional as F
from spreading import assert_as_plain, random_layout, spread
from torch_geometric.utils import scatter

NODES, EDGES = 7, 12
FORMS = [
    lambda x, w, y, ends: x[ends[0]] @ w,
    lambda x, w, y, ends: scatter(x[ends[0]] @ w, ends[1], 0, NODES, "mean"),
    lambda x, w, y, ends: scatter((x @ w)[ends[0]], ends[1], 0, NODES, "max"),
    lambda x, w, y, ends: F.cross_entropy((x @ w)[y > 0], y[y > 0]),
    lambda x, w, y, ends: F.batch_norm(x @ w, None, None, training=True),
    lambda x, w, y, ends: F.embedding(y, w, padding_idx=1) * x,
    lambda x, w, y, ends: torch.cat([x[ends[0], 0], (x @ w).softmax(0)[:, 1]]),
    lambda x, w, y, ends: (x @ w)[:, 0].sort().values,
]


def test_second_derivatives_equal_plain_torch(run):
    def job():
        torch.manual_seed(0)
        nodes = random_layout(NODES, 3)
        x, w = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (NODES, 3))
        y = spread(torch.arange(NODES) % 3, nodes)
        ends = spread(torch.randint(NODES, (2, EDGES)), random_layout(EDGES, 7, nodes), 1)
        for form in FORMS:

            def gradients(x, w, *others, form=form):
                return torch.autograd.grad(
                    form(x, w, *others).sin().sum(), [x, w], create_graph=True
                )

            assert_as_plain(gradients, spread(x, nodes), w, y, ends, gathers=None)

    run(job, workers=3)
