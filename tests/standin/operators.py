"""Each of torch's operations: checked, counted, and run on the CPU."""

from collections import Counter
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import Tag, Tensor
from torch._C import DispatchKey, DispatchKeySet

from standin import cuda, memory, pinned
from standin.graphs import Address
from standin.streams import card_of, host_waits_for, land_copies, machine, queue_work, thread

aten = torch.ops.aten

_INDEXING = {aten.index, aten._index_put_impl_}  # These take indices from the host too.
# Those that wait for a card although torch's tags do not say so.
_READ_BACK = {aten.histc, aten.linalg_eigh, aten._linalg_eigh}
_READ_THEIR_VALUE = {aten.masked_fill_.Tensor, aten.index_fill_.int_Tensor}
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
    if (size := torch.Size(args[0]).numel()) > machine.card_bytes:  # The host might refuse it too.
        size *= (kwargs.get("dtype") or torch.float32).itemsize
        memory.allocator.make_room(size, memory.allocator.common)
    new = op(*args, device=torch.device("cpu"), **kwargs)
    return memory.to_card(new, card_of(device), is_unset=True)


def _resize(op, tensor, size, memory_format=None):
    wanted = (tensor.storage_offset() + torch.Size(size).numel()) * tensor.element_size()
    if wanted > tensor.untyped_storage().nbytes():
        assert not tensor.numel(), "The stand-in grows only empty tensors."
        return tensor.set_(tensor.new_empty(size))
    if list(tensor.shape) != size:
        tensor.as_strided_(size, torch.empty(size, device="meta").stride())
    return tensor


def _to_copy(op, source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format)
    if target.is_cpu and non_blocking:
        pinned.pin(target)
    return target.copy_(source, non_blocking)


def _copy(op, target, source, non_blocking=False):
    source = torch.as_tensor(source)  # A Python number arrives as one.
    if not target.numel():
        return target
    stream = queue_work((source if target.is_cpu else target).device.index)
    of_host = target if target.is_cpu else source if source.is_cpu else None
    counts = Counter()
    if of_host is not None:
        counts.update({"bytes_down" if target.is_cpu else "bytes_up": source.nbytes})
        _wait_if_cuda_would(stream, of_host, target.is_cpu, non_blocking)
    if stream.capture:
        ends = (Address(tensor, "copy_") for tensor in (target, source))
        stream.capture.work.append(partial(_replay_copy, *ends, counts))
        return target
    machine.counts.update(counts, **({"read_backs": 1} if target.is_cpu else {}))
    for tensor, writes in ((source, False), (target, True)):
        if not tensor.is_cpu:
            memory.use(tensor, stream, writes, "copy_")
    if of_host is not None:
        land_copies(into=of_host)
    if target.is_cpu and machine.known.ticks.get(stream, 0) < stream.point.ticks[stream]:
        with machine.lock:
            copy = (stream, stream.point.ticks[stream], target, _twin(source).clone())
            machine.copies.append(copy)
    else:
        _twin(target).copy_(_twin(source))
    return target


def _wait_if_cuda_would(stream, of_host, is_target, non_blocking):
    is_direct = of_host.is_pinned() and of_host.is_contiguous()  # Else torch makes a pageable copy.
    if stream.capture and not (is_direct and non_blocking):
        stream.capture.fail("a captured copy must be non-blocking, and its host memory pinned")
    if not non_blocking or (is_target and not is_direct):
        cause = "a copy to the host" if is_target else "a blocking copy from the host"
        host_waits_for(stream.point, cause)
    elif not is_direct:  # The driver stages it, and may wait for the stream. torch cannot tell.
        machine.counts.update(waits=1, pageable_copies=1)


def _replay_copy(target, source, counts, stream):
    machine.counts.update(counts)
    target.on_host().copy_(source.on_host())
    source.use(stream, False)
    target.use(stream, True)


def _compute(op, *args, **kwargs):
    if op.overloadpacket in _INDEXING:
        args = _with_indices_beside(*args)
    given, written = tensors_in(args, kwargs), _written_by(op, args, kwargs)
    card = _only_card(op, given, kwargs)
    if any(tensor.is_cpu for tensor in written):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} writes to cpu."
        )
    stream = queue_work(card)
    if error := thread.last_error:
        thread.last_error = 0
        raise RuntimeError(f"CUDA error ({error}), left by an earlier call in this thread")
    if _reads_back(op, args, kwargs):
        machine.counts["read_backs"] += 1
        host_waits_for(stream.point, op)

    twins = {id(tensor): _twin(tensor) for tensor in given}
    # An empty `out` may grow, which a twin's memory cannot.
    twins |= {id(tensor): twins[id(tensor)].clone() for tensor in written if not tensor.numel()}
    if stream.capture:
        twins, result = _without_numbers(op, args, kwargs, twins)
    else:
        result = _on_cpu(op, *mapped(lambda tensor: twins[id(tensor)], (args, kwargs)))

    for tensor in written:
        if tensor.shape != twins[id(tensor)].shape:
            tensor.set_(memory.to_card(twins[id(tensor)].clone(), card))
    own = {id(twins[id(tensor)]): tensor for tensor in written}
    result = mapped(lambda new: own[id(new)] if id(new) in own else _to_card(new, card), result)
    if stream.capture:
        recorded = mapped(partial(_Recorded, by=str(op)), (args, kwargs, written, result))
        stream.capture.work.append(partial(_replay, op, *recorded))
        return result
    for tensors, writes in ((given, False), (tensors_in(written, result), True)):
        for part in (part for tensor in tensors if not tensor.is_cpu for part in _parts(tensor)):
            memory.use(part, stream, writes, str(op))
    return result


def _on_cpu(op, args, kwargs, device="cpu"):
    kwargs = kwargs | {"device": torch.device(device)} if "device" in kwargs else kwargs
    facts = _facts_of(op)
    # A tensor that wraps a Python number arrives as the number, which another overload takes.
    is_wrapped = any(not isinstance(args[at], Tensor) for at in facts.tensors if at < len(args))
    with cuda.drawing(facts.is_random):
        return (op.overloadpacket if is_wrapped else op)(*args, **kwargs)


def _without_numbers(op, args, kwargs, twins):
    """In a capture nothing runs. Zeros give the results' shapes, or else torch's formulas do."""

    def run(device):
        blanks = {key: _blank(twin, device) for key, twin in twins.items()}
        arguments = mapped(lambda tensor: blanks[id(tensor)], (args, kwargs))
        return blanks, _on_cpu(op, *arguments, device)

    drawn = torch.cuda.get_rng_state()
    try:
        return run("cpu")
    except (RuntimeError, IndexError):
        blanks, result = run("meta")
        own = set(map(id, blanks.values()))
        return blanks, mapped(lambda new: new if id(new) in own else _blank(new, "cpu"), result)
    finally:
        torch.cuda.set_rng_state(drawn)


def _blank(tensor, device):
    return _with_parts(tensor, partial(torch.zeros_like, device=device))


class _Recorded:
    """A tensor in a graph. One of the host's is a number, which keeps its value."""

    def __init__(self, tensor, by):
        self._form = tensor.layout, tensor.shape, tensor.is_sparse and tensor.is_coalesced()
        self.parts = [Address(part.clone() if part.is_cpu else part, by) for part in _parts(tensor)]

    def on_host(self):
        return _of_parts([part.on_host() for part in self.parts], *self._form)


def _replay(op, args, kwargs, written, result, stream):
    fresh = _on_cpu(op, *mapped(_Recorded.on_host, (args, kwargs), _Recorded))
    for old, new in zip(tensors_in(result, kind=_Recorded), tensors_in(fresh), strict=True):
        for address, part in zip(old.parts, _parts(new), strict=True):
            if (place := address.on_host()).data_ptr() != part.data_ptr():
                place.copy_(part)
    for tree, writes in (((args, kwargs), False), (written, True)):
        for recorded in tensors_in(tree, kind=_Recorded):
            for address in recorded.parts:
                address.use(stream, writes)


def _cusparse(op, *args, **kwargs):
    machine.seconds_ahead += _CUSPARSE_SECONDS
    return _compute(op, *args, **kwargs)


def _only_card(op, tensors, kwargs):
    """As in CUDA, only a host tensor without dimensions may join in, as a number."""
    devices = {t.device for t in tensors if t.dim() or not t.is_cpu}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}.")
    return card_of(kwargs.get("device") or devices.pop())


def _with_indices_beside(tensor, indices, *rest):
    if tensor.is_cpu:
        raise RuntimeError("indices should be either on cpu or on the same device as the tensor")
    indices = mapped(lambda index: index.to(tensor.device), indices)
    if rest and not rest[0].dim() and not _is_one_mask(indices):
        rest = rest[0].to(tensor.device), *rest[1:]
    return tensor, indices, *rest


def _is_one_mask(indices):
    return [index.dtype for index in tensors_in(indices)] == [torch.bool]


def _reads_back(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        if args[2:] and args[2].is_cpu and _is_one_mask(args[1]):  # That is `masked_fill_`.
            return False
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if op in _READ_THEIR_VALUE:
        return not args[-1].is_cpu
    if op is aten.segment_reduce.default:
        return kwargs.get("lengths") is not None and not kwargs.get("unsafe")
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return _facts_of(op).reads_back


@cache
def _facts_of(op):
    arguments = list(enumerate(op._schema.arguments))
    is_tagged = {Tag.dynamic_output_shape, Tag.data_dependent_output}.intersection(op.tags)
    return SimpleNamespace(
        reads_back=bool(is_tagged) or op.overloadpacket in _READ_BACK,
        is_random=Tag.nondeterministic_seeded in op.tags,
        tensors=[at for at, argument in arguments if str(argument.type) == "Tensor"],
        written=[(at, argument.name) for at, argument in arguments if argument.is_write],
    )


def _written_by(op, args, kwargs):
    places = _facts_of(op).written
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places])


def tensors_in(*trees, kind=Tensor):
    found = []
    mapped(found.append, trees, kind)
    return found


def mapped(function, tree, kind=Tensor):
    """As torch's `tree_map_only`, in a fraction of its time."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: mapped(function, value, kind) for name, value in tree.items()}
    if type(tree) in (list, tuple) or hasattr(tree, "_fields") or hasattr(tree, "n_fields"):
        return getattr(tree, "_make", type(tree))([mapped(function, item, kind) for item in tree])
    return tree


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
    return _of_parts(parts, tensor.layout, tensor.shape, tensor.is_sparse and tensor.is_coalesced())


def _of_parts(parts, layout, shape, is_coalesced):
    if layout == torch.strided:
        return parts[0]
    options = {"device": parts[0].device, "check_invariants": False}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, shape, is_coalesced=is_coalesced, **options)
    return torch.sparse_csr_tensor(*parts, shape, **options)


_SPECIAL = {
    (aten.empty, ""): _empty,
    (aten.empty_strided, ""): _empty,
    (aten.resize_, ""): _resize,
    (aten._to_copy, ""): _to_copy,
    (aten.copy_, ""): _copy,
    (aten.mm, "SparseCsr"): _cusparse,
}
