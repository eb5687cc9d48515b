"""The models that `to_hetero` makes: a `GraphModule`, whose code calls a layer once per relation.

A copy of that code makes each layer's calls together. The module's own graph stays as it is.
"""

import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch_geometric.nn import MessagePassing

from halograph.nn.arguments import Method
from halograph.nn.typed import run_together


def grouped_forward(module: GraphModule) -> Method:
    """It gives what the module's forward gives."""
    kind: Any = type(module)  # Each such module has a class of its own.
    if getattr(kind, "grouped_from", None) != module.code:
        graph = copy.deepcopy(module.graph)
        for calls in list(_layers(module, graph)):
            _group(graph, calls)
        kind.grouped_forward = type(GraphModule(module, graph)).forward
        kind.grouped_from = module.code
    return kind.grouped_forward.__get__(module)


def keep_wrapper_in_copies(module: GraphModule) -> None:
    """torch's deep copy would drop a `forward` on the instance, and its pickle would not end."""
    kind: Any = type(module)
    kind.__deepcopy__, kind.__reduce__ = _deep_copy, _reduced


def _deep_copy(module: GraphModule, memo: dict[int, Any]) -> GraphModule:
    base: Any = super(type(module), module)
    twin = base.__deepcopy__(memo)
    if "forward" in vars(module):
        twin.forward = copy.deepcopy(module.forward, memo)
        keep_wrapper_in_copies(twin)
    return twin


def _reduced(module: GraphModule) -> Any:
    base: Any = super(type(module), module)
    rebuild, (body, *rest) = base.__reduce__()
    body.pop("forward", None)
    return rebuild, (body, *rest)


def _layers(module: GraphModule, graph: Graph) -> Iterator[list[Node]]:
    """The runs of several calls of graph layers, of which none reads another's result."""
    calls: list[Node] = []
    for node in graph.nodes:  # The last is the output.
        is_layer = node.op == "call_module" and isinstance(
            module.get_submodule(node.target), MessagePassing
        )
        if not is_layer or any(read in calls for read in node.all_input_nodes):
            if len(calls) > 1:
                yield calls
            calls = []
        if is_layer:
            calls.append(node)


def _group(graph: Graph, calls: list[Node]) -> None:
    sums = _sums_of(graph, calls)
    with graph.inserting_before(calls[0]):
        given = [(graph.create_node("get_attr", c.target), c.args, c.kwargs) for c in calls]
        results = graph.call_function(run_together, (given, sums))
        outs = [graph.call_function(operator.getitem, (results, n)) for n in range(len(calls))]
    for call, out in zip(calls, outs, strict=True):
        call.replace_all_uses_with(out)
        graph.erase_node(call)


def _sums_of(graph: Graph, calls: list[Node]) -> list[int]:
    """A number for each call, which those share whose results are only added to each other.
    Those additions then pass over a None."""
    terms = {call: [call] for call in calls}
    for node in graph.nodes:
        if node.target is not torch.add or node.kwargs or len(node.all_input_nodes) != 2:
            continue
        if all(term in terms and len(term.users) == 1 for term in node.all_input_nodes):
            terms[node] = [call for term in node.all_input_nodes for call in terms.pop(term)]
            node.target = _add
    numbers = {call: number for number, added in enumerate(terms.values()) for call in added}
    return [numbers[call] for call in calls]


def _add(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return torch.add(first, second)
