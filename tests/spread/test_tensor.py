import pytest
import torch
from spreading import assert_as_plain, plain, random_layout, spread
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import halograph as hg


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("workers", [1, 3])
def test_operands_meet_on_the_same_rows(run, workers):
    def job():
        for seed in range(4):
            rows = random_layout(11, seed)
            x, other = spread(drawn(11, 3), rows), spread(drawn(11, 1), random_layout(11, 9, rows))
            assert_as_plain(
                lambda x, y, w, b: x * y + w * b.exp() + x * b, x, other, drawn(11, 3), drawn(3)
            )

    run(job, workers=workers)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_function_without_a_rule_gathers(run, workers):
    def job():
        x = spread(drawn(3, 11), random_layout(11), axis=1)
        assert_as_plain(lambda x: torch.linalg.svdvals(x), x, gathers=1)
        assert_as_plain(lambda x: (x * 1).tril_(4), x, gathers=1)

    run(job, workers=workers)


def test_a_model_needs_no_rules(run):
    def job():
        data = Data(drawn(30, 4).detach(), torch.randint(30, (2, 90)))
        model, distributed = GCN(4, 8, 2).double(), hg.distribute(data)
        out = model(distributed.x, distributed.edge_index)
        torch.testing.assert_close(plain(out), model(data.x, data.edge_index))

    run(job)
