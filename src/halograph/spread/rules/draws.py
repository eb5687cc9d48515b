"""Random numbers that do not depend on the number of workers.

All workers draw a small tensor whole, and so get plain torch's numbers. For a large one they draw
only a key, and each row is a hash of that key and its own. Their generators stay alike either way.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from halograph.kernels.cpu.normal import uniform_rows
from halograph.spread.operands import local_rows
from halograph.spread.rules.factories import trainable
from halograph.spread.tensor import Function, Spread, named, rule

MOST_DRAWN_WHOLE = 2**22  # Elements.


def _fill(
    x: Spread,
    generator: torch.Generator | None,
    draw: Callable[[Tensor], Tensor],
    from_uniform: Callable[[Tensor], Tensor],
) -> Spread:
    """Fills x as `draw` does a plain tensor. `from_uniform` turns numbers between 0 and 1 into
    those of the same distribution."""
    nodes = x.rows.nodes  # The order of a batch's nodes depends on the workers.
    if x.whole_shape.numel() <= MOST_DRAWN_WHOLE and nodes.keys is nodes.index:
        whole = draw(x.local.new_empty(x.whole_shape))
        x.local.copy_(local_rows(whole, x.rows, x.axis))
        return x
    draw(x.local.new_empty(0))  # torch checks the arguments.
    device = generator.device if generator else "cpu"
    key = int(torch.randint(2**62, (), generator=generator, device=device))
    rows = x.local.movedim(x.axis, 0)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    uniform = uniform_rows(x.rows.keys.cpu().numpy(), prod(rows.shape[1:]), key, dtype)
    uniform = uniform.to(x.device).add_(1).div_(2).clamp_(max=1 - 2**-24)
    rows.copy_(from_uniform(uniform).view(rows.shape))
    return x


@rule(Tensor.uniform_)
def uniform_(
    func: Function, x: Spread, *args: float, generator: Any = None, **by_name: float
) -> Any:
    bounds = {"from": 0.0, "to": 1.0} | dict(zip(("from", "to"), args, strict=False)) | by_name
    low, high = bounds["from"], bounds["to"]
    return _fill(
        x,
        generator,
        lambda whole: whole.uniform_(low, high, generator=generator),
        # Half precision would round the largest up to the bound.
        lambda u: u.clamp_(max=1 - torch.finfo(x.dtype).eps / 2).mul_(high - low).add_(low),
    )


@rule(Tensor.normal_)
def normal_(
    func: Function, x: Spread, mean: float = 0.0, std: float = 1.0, *, generator: Any = None
) -> Spread:
    return _fill(
        x,
        generator,
        lambda whole: whole.normal_(mean, std, generator=generator),
        lambda u: torch.special.ndtri(u, out=u).mul_(std).add_(mean),
    )


@rule(Tensor.exponential_)
def exponential_(func: Function, x: Spread, lambd: float = 1.0, *, generator: Any = None) -> Spread:
    return _fill(
        x,
        generator,
        lambda whole: whole.exponential_(lambd, generator=generator),
        lambda u: u.log_().div_(-lambd),
    )


@rule(Tensor.bernoulli_)
def bernoulli_(func: Function, x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Any:
    if isinstance(p, Tensor) or not isinstance(x, Spread):
        return NotImplemented
    return _fill(
        x, generator, lambda whole: whole.bernoulli_(p, generator=generator), lambda u: u.lt_(p)
    )


@rule(*named("bernoulli"))
def bernoulli(func: Function, input: Spread, *, generator: Any = None) -> Any:
    if input.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    p = input.local
    torch._assert_async(((p >= 0) & (p <= 1)).all(), "Probabilities must lie between 0 and 1.")
    uniform = input.like(p.new_empty(p.shape)).uniform_(generator=generator)
    assert isinstance(uniform, Spread)
    return input.like(p.clone().copy_(uniform.local < p))  # As torch's, its gradient is zero.


@rule(torch.rand_like, torch.randn_like)
def drawn_like(
    func: Function,
    input: Spread,
    *,
    generator: Any = None,
    requires_grad: bool = False,
    **options: Any,
) -> Tensor:
    x = input.like(torch.empty_like(input.local, **options))
    (x.uniform_ if func is torch.rand_like else x.normal_)(generator=generator)
    return trainable(x, requires_grad)


@rule(torch.nn.init.uniform_, torch.nn.init.normal_, torch.nn.init.constant_)
@torch.no_grad()
def initialize(func: Function, tensor: Spread, generator: Any = None, **numbers: float) -> Tensor:
    if func is torch.nn.init.constant_:
        return tensor.fill_(numbers["val"])
    return getattr(tensor, func.__name__)(*numbers.values(), generator=generator)
