"""Each of torch's operations: checked, counted, and run on the CPU."""

from functools import partial

import torch
from torch import Tag, Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only

from standin import cuda, memory
from standin.streams import (
    card_of,
    host_waits_for,
    machine,
    queue_work,
)

aten = torch.ops.aten

_INDEXING = {aten.index, aten._index_put_impl_}  # These take indices from the host too.
# Those that wait for a card although torch's tags do not say so.
_READ_BACK = {aten.histc, aten.linalg_eigh, aten._linalg_eigh}
_ON_METADATA = {
    *(aten.set_, aten.is_set_to, aten._nnz, aten.sparse_dim, aten.dense_dim, aten.is_coalesced),
    *(aten._coalesced_, aten._sparse_coo_tensor_with_dims),
    aten._sparse_coo_tensor_with_dims_and_tensors,
}
_CUSPARSE_SECONDS = 1.0  # So that our kernels win each race, which the interpreter would lose.
_library = torch.library.Library("aten", "IMPL")


def install():
    """The stand-in has each operation that the CPU has a kernel of its own for."""
    for layout in ("", "Sparse", "SparseCsr"):
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(f"{layout}CPU"):
            if name.startswith("aten::"):
                op = operator_named(name.removeprefix("aten::"))
                _library.impl(op, _kernel_for(op, layout), f"{layout}PrivateUse1")
    # torch's own would ask for pinned memory, and know no backend but its own.
    for op in (aten._to_copy.default, aten.copy_.default):
        _library.impl(op, _kernel_for(op, ""), "PrivateUse1")


def operator_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _kernel_for(op, layout):
    if op.is_view or op.overloadpacket in _ON_METADATA:  # The CPU's code serves any device.
        return partial(op.redispatch, DispatchKeySet(getattr(DispatchKey, f"{layout}CPU")))
    run = _SPECIAL.get((op.overloadpacket, layout), _compute)

    def kernel(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
        ):
            return run(op, *args, **kwargs)

    return kernel


def _empty(op, *args, device, pin_memory=None, **kwargs):
    memory.make_room(op(*args, device=torch.device("meta"), **kwargs).untyped_storage().nbytes())
    new = op(*args, device=torch.device("cpu"), **kwargs)
    new.untyped_storage().fill_(255)  # NaN or -1, so that reading it shows.
    return memory.to_card(new, card_of(device))


def _resize(op, tensor, size, memory_format=None):
    wanted = (tensor.storage_offset() + torch.Size(size).numel()) * tensor.element_size()
    if wanted > tensor.untyped_storage().nbytes():
        assert not tensor.numel(), "The stand-in grows only empty tensors."
        return tensor.set_(tensor.new_empty(size))
    if list(tensor.shape) != size:
        tensor.as_strided_(size, torch.empty(size, device="meta").stride())
    return tensor


def _to_copy(op, source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    options = {"dtype": dtype, "device": device, "memory_format": memory_format}
    return torch.empty_like(source, **options).copy_(source, non_blocking)


def _copy(op, target, source, non_blocking=False):
    source = torch.as_tensor(source)  # A Python number arrives as one.
    if not target.numel():
        return target
    stream = queue_work((source if target.is_cpu else target).device.index)
    for tensor, writes in ((source, False), (target, True)):
        if not tensor.is_cpu:
            memory.use(tensor, stream, writes, "copy_")
    if target.is_cpu:
        machine.counts.update(read_backs=1, bytes_down=source.nbytes)
        host_waits_for(stream.point, "a copy to the host")
    elif source.is_cpu:
        machine.counts.update(bytes_up=source.nbytes)
        if not non_blocking:
            host_waits_for(stream.point, "a blocking copy from the host")
    _twin(target).copy_(_twin(source))
    return target


def _compute(op, *args, **kwargs):
    if op.overloadpacket in _INDEXING:
        args = _with_indices_beside(*args)
    card = _only_card(op, args, kwargs)
    written = _written_by(op, args, kwargs)
    if any(tensor.is_cpu for tensor in written):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} writes to cpu."
        )
    stream = queue_work(card)
    if _reads_back(op, args, kwargs):
        machine.counts["read_backs"] += 1
        host_waits_for(stream.point, op)

    twins = {id(tensor): _twin(tensor) for tensor in tensors_in(args, kwargs)}
    # An empty `out` may grow, which a twin's memory cannot.
    twins |= {id(tensor): twins[id(tensor)].clone() for tensor in written if not tensor.numel()}
    on_host = tree_map_only(Tensor, lambda tensor: twins[id(tensor)], (args, kwargs))
    on_host = tree_map_only(torch.device, lambda _: torch.device("cpu"), on_host)
    with cuda.drawing(Tag.nondeterministic_seeded in op.tags):
        # A tensor that wraps a Python number arrives as the number, which another overload takes.
        pairs = zip(op._schema.arguments, args, strict=False)
        is_wrapped = any(str(a.type) == "Tensor" and not isinstance(x, Tensor) for a, x in pairs)
        result = (op.overloadpacket if is_wrapped else op)(*on_host[0], **on_host[1])

    for tensor in written:
        if tensor.shape != twins[id(tensor)].shape:
            tensor.set_(memory.to_card(twins[id(tensor)].clone(), card))
    given = {id(twins[id(tensor)]): tensor for tensor in written}
    result = tree_map_only(
        Tensor, lambda new: given[id(new)] if id(new) in given else _to_card(new, card), result
    )
    for tensors, writes in ((tensors_in(args, kwargs), False), (tensors_in(written, result), True)):
        for part in (part for tensor in tensors if not tensor.is_cpu for part in _parts(tensor)):
            memory.use(part, stream, writes, str(op))
    return result


def _cusparse(op, *args, **kwargs):
    machine.seconds_ahead += _CUSPARSE_SECONDS
    return _compute(op, *args, **kwargs)


def _only_card(op, args, kwargs):
    """As in CUDA, only a host tensor without dimensions may join in, as a number."""
    devices = {t.device for t in tensors_in(args, kwargs) if t.dim() or not t.is_cpu}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}.")
    return card_of(kwargs.get("device") or devices.pop())


def _with_indices_beside(tensor, indices, *rest):
    if tensor.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    return tensor, tree_map_only(Tensor, lambda index: index.to(tensor.device), indices), *rest


def _reads_back(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    is_tagged = {Tag.dynamic_output_shape, Tag.data_dependent_output}.intersection(op.tags)
    return bool(is_tagged) or op.overloadpacket in _READ_BACK


def _written_by(op, args, kwargs):
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(argument.name) for argument in arguments if argument.is_write])


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _twin(tensor):
    return tensor if tensor.is_cpu else _with_parts(tensor, memory.on_host)


def _to_card(new, card):
    return _with_parts(new, lambda part: memory.to_card(part, card))


def _parts(tensor):
    if tensor.layout == torch.sparse_csr:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]


def _with_parts(tensor, convert):
    parts = [convert(part) for part in _parts(tensor)]
    if tensor.layout == torch.strided:
        return parts[0]
    options = {"device": parts[0].device, "check_invariants": False}
    if tensor.is_sparse:
        options["is_coalesced"] = tensor.is_coalesced()
        return torch.sparse_coo_tensor(*parts, tensor.shape, **options)
    return torch.sparse_csr_tensor(*parts, tensor.shape, **options)


_SPECIAL = {
    (aten.empty, ""): _empty,
    (aten.empty_strided, ""): _empty,
    (aten.resize_, ""): _resize,
    (aten._to_copy, ""): _to_copy,
    (aten.copy_, ""): _copy,
    (aten.mm, "SparseCsr"): _cusparse,
}
