"""An Inductor pass that finds an all-reduce, a residual add and an RMSNorm, and fuses them."""

import contextlib
import operator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from torch_mscc import _adapters
from torch_mscc._errors import ArgumentError
from torch_mscc._ops import library
from torch_mscc._ops.norm import FLOATS, Norm

aten, functional = torch.ops.aten, torch.ops._c10d_functional
CONVERSION = torch.ops.prims.convert_element_type.default
ADDS = (aten.add.Tensor, aten.add.Scalar)


class NoMatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise NoMatch


def _calls(node: object, *targets: object) -> bool:
    return isinstance(node, Node) and node.target in targets and not node.kwargs


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


@dataclass
class Match:
    """Grows outwards from an rsqrt. Conversions between floats only change roundings, so they may
    stand anywhere."""

    nodes: set[Node] = field(default_factory=set)  # what the fused operator replaces

    def source(self, node: Any) -> Any:
        while _calls(node, CONVERSION) and _value(node.args[0]).dtype in FLOATS:
            self.nodes.add(node)
            node = node.args[0]
        return node

    def arguments(self, node: Any, *targets: object) -> Any:
        _require(_calls(node := self.source(node), *targets))
        self.nodes.add(node)
        return node.args

    def product_with(self, node: Node) -> tuple[Node, Any]:
        """The multiplication that uses `node`, and its other factor."""
        node = self.last_conversion(node)
        _require(
            len(node.users) == 1 and _calls(product := next(iter(node.users)), aten.mul.Tensor)
        )
        self.nodes.add(product)
        return product, product.args[1] if product.args[0] is node else product.args[0]

    def last_conversion(self, node: Node) -> Node:
        while len(node.users) == 1 and _calls(user := next(iter(node.users)), CONVERSION):
            if user.args[1] not in FLOATS:
                break
            self.nodes.add(node := user)
        return node

    def all_reduce(self, node: Any) -> tuple[Node, str]:
        """Its input and its group."""
        (pending,) = self.arguments(node, functional.wait_tensor.default)
        input, reduction, group = self.arguments(pending, functional.all_reduce.default)[:3]
        _require(reduction == "sum" and isinstance(group, str))
        return input, group

    def terms(self, total: Node) -> tuple[Node, str, Node | None]:
        """The all-reduce's input, its group, and the residual."""
        if not _calls(total, aten.add.Tensor):
            return (*self.all_reduce(total), None)
        first, second = self.arguments(total, aten.add.Tensor)
        try:
            Match().all_reduce(first)
        except NoMatch:
            first, second = second, first
        _require(isinstance(second, Node))
        return (*self.all_reduce(first), _without_widening(second))


def _without_widening(node: Any) -> Any:
    is_widening = _calls(node, CONVERSION) and node.args[1] == torch.float32
    return node.args[0] if is_widening and _value(node.args[0]).dtype in FLOATS else node


def _weight_and_bias(factor: Any) -> tuple[Node, float]:
    factor, bias = _without_widening(factor), 0.0
    if _calls(factor, *ADDS) and isinstance(factor.args[1], int | float):
        factor, bias = _without_widening(factor.args[0]), float(factor.args[1])
    _require(isinstance(factor, Node))
    return factor, bias


def _fuse(graph: Graph, rsqrt: Node) -> None:
    match = Match({rsqrt})
    mean, eps = match.arguments(rsqrt.args[0], *ADDS)
    square, dims, *keeps = match.arguments(mean, aten.mean.dim)
    base, exponent = match.arguments(square, aten.pow.Tensor_Scalar)
    total = match.source(base)
    normed, factor = match.product_with(rsqrt)
    _require(exponent == 2 and keeps == [True] and isinstance(eps, int | float) and eps >= 0)
    _require(match.source(factor) is total and list(dims) in ([-1], [_value(total).dim() - 1]))
    weighted, factor = match.product_with(normed)
    out, (weight, bias) = match.last_conversion(weighted), _weight_and_bias(factor)
    input, group, residual = match.terms(total)

    # The rest of the graph may use the output, and the new residual in the input's dtype.
    dtype = _value(input).dtype
    residuals = [total] if _value(total).dtype == dtype else []
    residuals += [
        user for user in total.users if _calls(user, CONVERSION) and user.args[1] == dtype
    ]
    match.nodes.update(residuals)
    inner = match.nodes - {out, *residuals}
    _require(all(user in match.nodes for node in inner for user in node.users))
    _require(
        _value(out).dtype == dtype and _value(out).is_contiguous() and _value(total).is_contiguous()
    )

    # The operator takes the all-reduce's place among the collectives.
    order = {node: index for index, node in enumerate(graph.nodes)}
    first = min(match.nodes, key=order.__getitem__)
    _require(
        all(
            n.op in ("placeholder", "get_attr") or order[n] < order[first]
            for n in (residual, weight)
            if n
        )
    )
    process_group = library.group_named(group)
    values = (_value(input), _value(residual), _value(weight), float(eps), bias)
    try:
        Norm(*values, process_group.size()).check()
        library.backend_for(process_group, _value(input).device)
    except (ArgumentError, TypeError):
        raise NoMatch from None

    fused = torch.ops.mscc.all_reduce_rms_norm.default
    with _value(input).fake_mode:
        token_value, outputs = torch.empty(0), fused(*values, group)
    with graph.inserting_before(first):
        token = graph.call_function(torch.ops.prims._make_token.default)
        arguments = (token, fused, input, residual, weight, float(eps), bias, group)
        call = graph.call_function(torch.ops.higher_order.with_effects, arguments)
        results = [graph.call_function(operator.getitem, (call, index)) for index in (1, 2)]
    token.meta["val"], call.meta["val"] = token_value, (token_value, *outputs)
    for result, value, replaced in zip(results, outputs, ([out], residuals), strict=True):
        result.meta["val"] = value
        for node in replaced:
            node.replace_all_uses_with(result)
    for node in sorted(match.nodes, key=order.__getitem__, reverse=True):
        graph.erase_node(node)


class FusionPass(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for rsqrt in graph.find_nodes(op="call_function", target=aten.rsqrt.default):
            with contextlib.suppress(NoMatch):
                _fuse(graph, rsqrt)

    def uuid(self) -> Any:
        """For torch's cache of graphs. What is fused depends on which groups are ours."""
        groups = dist.distributed_c10d._world.pg_names.items()
        ours = [
            (name, device)
            for group, name in groups
            for device in ("cpu", "cuda")
            if _adapters.backends_of(group, device)
        ]
        sources = tuple(map(str, sorted(Path(__file__).parent.glob("*.py"))))
        return get_hash_for_files(sources, str(sorted(ours)))
