"""Short random programs over node and edge tensors, which run on plain and on spread ones.

A program is lines of Python. Each is drawn from `STEPS`, and kept if plain torch accepts it. In a
step, `{f}` stands for any variable of floats, `{g}` for one of the same shape as `{f}`, `{m}` for
a mask, `{i}` for integers, `{a}` for anything, `{d}` for an axis and `{k}` for a small number.
"""

import random
import string
import warnings

import torch
import torch.nn.functional as F
from torch_geometric import utils
from torch_geometric.data import Data
from torch_geometric.nn import global_max_pool, global_mean_pool
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import halograph as hg
from halograph.spread.tensor import Spread

# Those with `=` or a trailing `;` change a variable. The others give a new one.
# Some copy, to keep out what torch leaves undefined: a write through NumPy or `.data` to a tensor
# that autograd has saved, and a scatter whose source overlaps its target.
STEPS = """
{f} + {g} | {f} * {f} | {f} - {g} * 0.5 | 2 - {f} | {f} / ({g}.abs() + 1) | {f}.tanh() | {f}.relu()
F.elu({f}) | {f}.sigmoid() ** 2 | {f}.clamp(-0.31, 0.77) | torch.maximum({f}, {g} + 0.13)
torch.where({m}, {f}, {g}) | {f}.masked_fill({m}, 0.7) | {f} * {m} | torch.lerp({f}, {g}, 0.3)
{f} > 0.123 | {f} < {g} - 0.217 | ~{m} | {m} & {m} | {i} == {k} | {i} != {i} | {i} % 3 | {i} + 1
{a}.double() | {a}.clone() | {a}.detach() | {a}.contiguous() | {m}.long() | {a}.cpu()
{f}.data.clone()
{a}.unsqueeze({d}) | {a}.squeeze() | {a}.t() | {a}.transpose({d}, {d}) | {a}.flatten()
{a}.view(-1, 1) | {a}.reshape(-1) | {a}.view({a}.size(0), -1) | {f}.view(len({f}), 2, -1)
{f}.reshape(-1, 2) | {f}.view_as({g}) | {a}.movedim({d}, {d}) | {a}.flip({d}) | {a}.roll(1, {d})
{a}.unsqueeze(-1).expand(-1, 3) | {a}.expand_as({f}) | {a}.repeat(2, 1) | {a}.repeat(1, 2)
{a}.repeat_interleave(2, dim={d}) | {a}.chunk(2, {d})[-1] | {a}.split(3, {d})[0]
{a}.unbind({d})[{k}] | {a}.narrow({d}, 1, 2) | {a}.select({d}, {k}) | F.pad({f}, (1, 2))
torch.cat([{f}, {g}], {d}) | torch.cat([{a}, {a}], {d}) | torch.stack([{f}, {g}], {d})
{a}[{m}] | {a}[{m}] | {a}[:, {m}] | {a}[{i}] | {a}[{i}] | {a}[:, {i}] | {a}[{k}] | {a}[-1]
{a}[{k}:] | {a}[:{k}] | {a}[1::2] | {a}[:, {k}] | {a}[:, 1:3] | {a}[..., None] | {a}[None]
{a}[[2, 0, 2]] | {a}[{m}, {k}] | {a}[{i}, {i}] | {f}[torch.arange(len({f})), y] | {a}[{i}, :2]
{a}[{i}.numpy().copy()] | {a}[{m}.numpy().copy()]
{a}[{i} - 3] | {f}.masked_select({m}) | {m}.nonzero()
{a}.index_select({d}, {i}) | {f}.gather({d}, {i}) | {f}.gather(1, y.view(-1, 1))
torch.where({m})[0] | F.embedding({i}, {f}) | F.one_hot({i}) | {i}.bincount() | {i}.unique()
{f}[edge_index[0]] | {f}[edge_index[1]] | {f}[edge_index] | edge_index[{k}] | edge_index.flip(0)
{f}[{e}[0]] * {g}[{e}[1]] | {e}[:, {m}] | {e}[:, {e}[0] < {e}[1]] | torch.cat([{e}, {e}], 1)
{a}.sum({d}) | {a}.sum() | {f}.mean({d}, keepdim=True) | {f}.mean() | {f}.var({d}) | {f}.std()
{f}.max({d}).values | {f}.min({d}).indices | {f}.amax({d}) | {a}.max() | {f}.argmax({d})
{f}.argmax() | {m}.any({d}) | {m}.all() | {f}.logsumexp({d}) | {f}.norm(dim={d}) | {f}.norm(1)
{f}.softmax({d}) | {f}.log_softmax({d}) | {a}.cumsum({d}) | {f}.sort(dim={d}, stable=True)[0]
F.normalize({f}, dim={d}) | F.layer_norm({f}, {f}.shape[-1:]) | {f} - {f}.mean(0) | {f}.median()
F.batch_norm({f}, None, None, training=True) | F.cosine_similarity({f}, {g}, dim={d})
{f} @ weight | F.linear({f}, weight, bias) | {f}.t() @ {f} | {f} @ {f} | {f} @ {f}.t()
torch.einsum('nf,ng->fg', {f}, {f}) | torch.einsum('nf,fg->ng', {f}, {f}) | {f}.dot({g})
F.cross_entropy({f}, {i}) | F.cross_entropy({f}, y, bias.detach().abs(), ignore_index=1)
F.cross_entropy({f}[mask], y[mask], label_smoothing=0.1) | F.nll_loss({f}, y, reduction='none')
F.mse_loss({f}, {g}) | F.huber_loss({f}, {g}, reduction='sum')
F.kl_div({f}, {g}.sigmoid(), reduction='batchmean')
F.binary_cross_entropy_with_logits({f}, {g}.sigmoid(), pos_weight=bias.detach().abs())
utils.scatter({f}, {i}, 0, n, 'sum') | utils.scatter({f}, {e}[{k}], 0, n, 'mean')
utils.scatter({f}[{e}[0]], {e}[1], 0, n, 'max') | utils.scatter({f}[{e}[1]], {e}[0], 0, n, 'min')
utils.scatter({f}, {i}, 0, None, 'mul') | utils.softmax({f}, {e}[{k}], num_nodes=n)
utils.degree({i}, n, torch.float64) | global_mean_pool({f}, y) | global_max_pool({f}, y)
{f}.index_add(0, {i}, {f}) | {f}.index_add(0, {e}[1], {g}[{e}[0]]) | {f}.index_fill({d}, {i}, 2)
utils.add_self_loops({e}, num_nodes=n)[0] | utils.remove_self_loops({e}, {f})[1]
utils.add_remaining_self_loops({e}, {f}, num_nodes=n)[1] | gcn_norm({e}, {f}.abs() + 1, n)[1]
utils.to_undirected({e}, num_nodes=n) | utils.coalesce({e}, {f}, n)[1]
utils.subgraph({m}, {e}, num_nodes=n)[0] | utils.dropout_edge({e})[0] | utils.index_to_mask({i}, n)
torch.sparse.mm(torch.sparse_coo_tensor({e}, {f}, (n, n), check_invariants=True), {f})
torch.zeros_like({f}) | torch.ones_like({a}) | {f}.new_ones(n, 4) | {f}.new_zeros({g}.shape)
torch.rand_like({f}.contiguous()) | {f} * len({a}) | torch.tensor({a}.tolist(), dtype=float)
{f}.add_({g}); | {f}.mul_(0.5); | {f}.relu_(); | {f}.zero_(); | {f}.copy_({g}); | {f} -= {f}
{f}.masked_fill_({m}, -1); | {f}[{m}] = 0.3 | {f}[{m}] = {g}[{m}] | {f}[{i}] = 0.4 | {m}[{i}] = True
{f}[ids] += 1 | {f}[ids] = {g}[ids] | {f}[:{k}] = 0.6 | {f}[:, {k}] = y | {f}[{k}] = {g}[0]
{f}[{k}:].mul_(2); | {f}[0][{k}] = 5 | {f}.view(-1)[{k}] = 3
{f}.index_add_(0, {e}[{k}], edge_attr * 1);
{f}.scatter_add_(0, {e}.t(), edge_attr * 1); | {f}.unsqueeze_({d}); | torch.add({f}, 1, out={g});
{a}[..., None, None].expand(*{a}.shape, 2, 3).clone() | {f}[..., None] * bias | {a}.permute(1, 2, 0)
{a}.permute(0, 2, 3, 1) | {a}.permute(0, 3, 1, 2) | {a}.mT | {a}.flatten(1) | {a}.flatten(0, 1)
{a}.unflatten(-1, (2, -1)) | {a}.tile(2) | {a}.long() | {a}[:, ::2] | {a}.reshape_as({g})
{a}.ravel() | torch.hstack([{a}, {a}]) | torch.vstack([{a}, {a}]) | torch.stack([{a}, {a}], -1)
torch.cat([{f}, table]) | torch.cat([{f}.new_empty(0), {f}]) | {f}.prod({d}) | {f}.topk(2, {d})[0]
{f}.cummax({d})[0] | {f}.logcumsumexp({d}) | {f}.nansum({d}) | {f}.std({d}, keepdim=True)
torch.var_mean({f}, {d})[1] | {f}.sum((0, 1)) | {f}.amin((0, -1)) | {f}.norm(3, {d})
{f}.norm(torch.inf) | {m}.count_nonzero({d}) | {i}.unique(return_inverse=True)[1]
{i}.bincount({f}.detach()) | torch.outer({f}, {f}) | torch.addmm({f}, {f}, weight)
torch.bmm({f}[:, :, None], {g}[:, None]) | weight @ {f} | {f} @ bias | torch.diag_embed({f})
F.pairwise_distance({f}, {g} + 0.3) | F.group_norm({f}, 2, bias, bias) | F.prelu({f}, bias)
F.glu({f}) | F.gelu({f}) | F.softplus({f}) | F.rms_norm({f}, (4,), bias)
F.conv1d({f}[:, None], weight[:, None]) | F.max_pool1d({f}[:, None], 2)
F.instance_norm({f}.t()[None]) | F.bilinear({f}, {g}, weight[None])
F.batch_norm({f}, None, None, bias, bias, True) | F.layer_norm({f}, (4,), bias, bias)
F.embedding({i}, table, padding_idx=1) | {f}.take({i}) | F.l1_loss({f}, {g} + 0.1)
F.smooth_l1_loss({f}, {g}) | F.cross_entropy({f}, {g}.softmax(-1)) | F.nll_loss({f}[ids], y[ids])
F.binary_cross_entropy({f}.sigmoid(), {g}.detach().sigmoid())
F.triplet_margin_loss({f}, {g}, table) | F.margin_ranking_loss({f}, {g}, {g}.detach().sign())
F.cosine_embedding_loss({f}, {g}, mask * 2 - 1) | {f}.scatter({d}, {i}, 0.2)
{f}.scatter_add({d}, {i}, {f}) | {f}.index_copy(0, ids, {g}[ids]) | {f}.index_put(({i},), {f}, True)
{f}.gather(0, {e}.t()) | {f}.scatter_reduce(0, {e}.t(), edge_attr[:, :2], 'amax')
{f}.scatter_reduce(0, {e}[1, :, None].expand(-1, 4), {f}[{e}[0]], 'mean')
table.index_add(0, {e}[0], edge_attr)
{f}.scatter_reduce(0, {e}[1, :, None].expand(-1, 4), edge_attr, 'prod')
{f}.scatter_reduce(0, {e}[1, :, None].expand(-1, 4), edge_attr, 'amin') | {a}[{m}, None]
{a}[None, {i}] | {a}[..., {i}] | {a}[{i}, :, {k}] | {a}[:, {k}, {i}] | {a}[{i}[:, None], {i}]
{a}[{k}:, {i}] | {a}[{k}, {m}] | {a}[:0] | {a}[[]] | {a}[-3:-1] | {a}[{k}:, {k}] | {a}[ids][:, None]
{a}[chosen] | {a}[:, chosen] | {a}.split([1, len({a}) - 1])[1] | torch.isin({i}, ids)
{m}.nonzero(as_tuple=True)[-1] | {f}[:, {m}] = 0.1 | {f}[{m}, {k}] = 0.2 | {f}[{m}] = bias
{f}[{m}] -= 2 | {f}[:, {i}] = 0.5 | {f}[{k}:] = {g}[{k}:] | {f}[...] = {g} | {f}[{i}, {k}] = 1.5
{f}[ids] = bias | {m}[{k}:] = False | {m}.logical_not_(); | {m}.view(-1).fill_(True);
{i}.clamp_(max=1); | {i}[{m}] = 0 | {i}[:{k}] = 1 | {f}.t_(); | {f}.clamp_(-0.3, 0.41);
{f}.index_fill_(0, {i}, 3); | {a}.contiguous().zero_(); | {a}.reshape(-1).zero_();
torch.sum({f}[None] * 2, 0, out={g}); | {f}.fill_diagonal_(0.3); | {f}.diagonal()
"""
STEPS = [step.strip() for line in STEPS.strip().splitlines() for step in line.split(" | ")]
_LIBRARY = {"torch": torch, "F": F, "utils": utils, "gcn_norm": gcn_norm}
_LIBRARY |= {"global_max_pool": global_max_pool, "global_mean_pool": global_mean_pool}
_LEAVES = ("x", "edge_weight", "weight", "bias", "table")
# Nodes and edges. There may be as many of each, as many nodes as features, or hardly any.
SIZES = [(13, 31), (9, 9), (4, 11), (2, 5), (23, 17)]


def graph(nodes, edges):
    torch.manual_seed(nodes)
    return Data(
        x=torch.randn(nodes, 4, dtype=torch.float64),
        edge_index=torch.randint(nodes, (2, edges)),
        edge_weight=torch.rand(edges, dtype=torch.float64),
        edge_attr=torch.randn(edges, 4, dtype=torch.float64),
        y=torch.randint(4, (nodes,)),
        mask=torch.rand(nodes) < 0.6,
    )


def variables(data, seed, noise=0.0):
    """Copies of the graph's tensors, and some that are plain on every worker."""
    torch.manual_seed(seed)
    nodes = data.num_nodes
    found = {name: value.clone() for name, value in data}
    found |= {
        "weight": torch.randn(4, 4, dtype=torch.float64),
        "bias": torch.randn(4, dtype=torch.float64),
        "table": torch.randn(nodes, 4, dtype=torch.float64),
        "ids": torch.randperm(nodes)[: nodes // 2 + 1],
        "chosen": torch.rand(nodes) < 0.5,
    }
    generator = torch.Generator().manual_seed(0)
    for name in (*_LEAVES, "edge_attr") if noise else ():
        found[name] *= 1 + noise * torch.randn(found[name].shape, generator=generator).double()
    for name in _LEAVES if seed % 3 else ():
        found[name].requires_grad_()
    return found | {"n": nodes}


def draw_line(rng, known):
    tensors = {name: x for name, x in known.items() if isinstance(x, torch.Tensor)}

    def choose(fits):
        names = [name for name, x in tensors.items() if fits(x)]
        return rng.choices(names, [1 + 3 * name.startswith("v") for name in names])[0]

    step, first = rng.choice(STEPS), choose(torch.is_floating_point)
    is_edges = lambda x: x.dtype == torch.int64 and x.dim() == 2 and len(x) == 2  # noqa: E731
    fields = {
        "f": lambda: choose(torch.is_floating_point),
        "g": lambda: choose(lambda x: x.is_floating_point() and x.shape == known[first].shape),
        "m": lambda: choose(lambda x: x.dtype == torch.bool),
        "i": lambda: choose(lambda x: x.dtype == torch.int64),
        "e": lambda: choose(is_edges),
        "a": lambda: choose(lambda x: True),
        "d": lambda: rng.choice([0, 0, 1, -1]),
        "k": lambda: rng.choice([0, 1, 1, 2]),
    }
    line, last = "", {}
    for text, field, _, _ in string.Formatter().parse(step):
        line += text
        if field:  # A field that recurs is mostly the same again.
            if field not in last or rng.random() < 0.4:
                last[field] = first if field == "f" and "f" not in last else fields[field]()
            line += str(last[field])
    changes = step.endswith(";") or any(f" {sign}= " in step for sign in ("", "+", "-"))
    return line.rstrip(";") if changes else f"v{len(known)} = {line}"


def execute(lines, known):
    for line in lines:
        exec(line, dict(_LIBRARY), known)
    return known


def draw_program(data, seed):
    rng, lines = random.Random(seed), []
    known, length = variables(data, seed), rng.randint(3, 8)
    while len(lines) < length:
        line = draw_line(rng, known)
        try:
            execute([line], known)
            tensors = [x for x in known.values() if isinstance(x, torch.Tensor)]
            if all(x.numel() < 5000 and x.isfinite().all() for x in tensors):
                lines.append(line)
                continue
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError):
            pass
        known = execute(lines, variables(data, seed))
    return lines


def results(lines, data, seed, noise=0.0):
    """Every variable at the end, and the leaves' gradients of a random sum of them."""
    known = execute(lines, variables(data, seed, noise))
    tensors = {name: x for name, x in known.items() if isinstance(x, torch.Tensor)}
    generator = torch.Generator().manual_seed(seed)
    trained = [x for x in tensors.values() if x.requires_grad]
    weights = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in trained]
    if trained:
        sum((x * weight).sum() for x, weight in zip(trained, weights, strict=True)).backward()
        tensors |= {f"{name}.grad": known[name].grad.to_dense() for name in _LEAVES}
    return {
        name: torch.tensor(x.tolist(), dtype=x.dtype).view(x.shape) for name, x in tensors.items()
    }


def difference(got, expected):
    try:
        torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-8)
    except AssertionError as error:
        return str(error)
    return None


def reference(data, seed):
    """A program and plain torch's results. None if torch cannot differentiate it, or if the last
    bits of its inputs matter, as where a maximum lies between two sums that differ by rounding."""
    lines = draw_program(data, seed)
    try:
        expected, nearby = (results(lines, data, seed, noise) for noise in (0.0, 1e-13))
    except (RuntimeError, IndexError):
        return None
    return None if difference(nearby, expected) else (lines, expected)


def differences(first, count):
    """Collective: a report on each of `count` programs that gives other results when spread.
    Seeds start at `first`."""
    graphs = [graph(*size) for size in SIZES]
    distributed = [hg.distribute(data) for data in graphs]
    reports, seed = [], first
    with warnings.catch_warnings(action="ignore"):
        while count:
            seed += 1
            if found := reference(graphs[seed % len(SIZES)], seed):
                (lines, expected), count = found, count - 1
                data = distributed[seed % len(SIZES)]
                assert isinstance(data.x, Spread)
                try:
                    problem = difference(results(lines, data, seed), expected)
                except Exception as error:
                    problem = repr(error)
                if problem:
                    reports.append(
                        "\n".join([f"seed {seed}, {data.num_nodes} nodes", *lines, problem])
                    )
    return reports
