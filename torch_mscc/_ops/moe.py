"""Dispatch and combine as operators of torch.ops.mscc, and their gradients. Each is the other's.

A rank whose experts got no token may have results that do not depend on what it received, and its
backward pass would then leave out a call that its peers make. So dispatch also returns an empty
tensor, the link, which combine takes: autograd always goes from the one to the other.
"""

from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from torch_mscc._errors import ArgumentError
from torch_mscc._ops.library import backend_for, group_named
from torch_mscc._ops.norm import FLOATS

WORD_TOKENS = 32  # MSCC_WORD_TOKENS
RESULTS, TOKEN_GRADIENTS, WEIGHT_GRADIENTS, SCALE_GRADIENTS = range(4)  # mscc_moe_contents

# Tokens, expert ids, weights, scales, counts, routes and the link.
Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _outputs(given: tuple[Tensor, Tensor, Tensor, Tensor], ranks: int, max_tokens: int) -> Outputs:
    tokens, ids, weights, scales = (one.new_empty(ranks, max_tokens, one.shape[1]) for one in given)
    counts = tokens.new_empty(ranks, dtype=torch.int32)
    words = -(-max_tokens // WORD_TOKENS) + 1  # as mscc_route_words
    routes = tokens.new_empty(2, ranks, words, dtype=torch.int64)
    return tokens, ids, weights, scales, counts, routes, weights.new_empty(0)


def run_dispatch(
    group: Any,
    given: tuple[Tensor, Tensor, Tensor, Tensor],
    rank: int,
    ranks: int,
    experts: int,
    max_tokens: int,
    zero_empty_rows: bool,
) -> Outputs:
    """`given` has the tokens, expert ids, weights and scales, each with two dimensions. `rank` and
    `ranks` are those that the experts were dealt by: a group can be reconfigured."""
    if (rank, ranks) != (group.rank(), group.size()):
        raise ArgumentError(
            f"mscc: dispatch: the dispatcher was made for rank {rank} of {ranks}, but this is now "
            f"rank {group.rank()} of {group.size()}; make a new one, and deal the experts again"
        )
    made = tokens, *routing, routes, _ = _outputs(given, ranks, max_tokens)
    backend_for(group, tokens.device)._dispatch_tokens(
        (given[0], tokens, routes), (*given[1:], *routing), experts, zero_empty_rows
    )
    return made


def run_combine(
    group: Any, results: Tensor, routes: Tensor, token_count: int, contents: int = RESULTS
) -> Tensor:
    out = results.new_empty(token_count, results.shape[2])
    backend_for(group, results.device)._follow_routes(results, out, routes, True, contents)
    return out


@torch.library.custom_op("mscc::moe_dispatch", mutates_args=())
def _dispatch(
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    scales: Tensor,
    rank: int,
    ranks: int,
    experts: int,
    max_tokens: int,
    zero_empty_rows: bool,
    group_name: str,
) -> Outputs:
    given = (tokens, expert_ids, weights, scales)
    return run_dispatch(
        group_named(group_name), given, rank, ranks, experts, max_tokens, zero_empty_rows
    )


@_dispatch.register_fake
def _(*arguments: Any) -> Outputs:
    tokens, expert_ids, weights, scales, _, ranks, _, max_tokens, *_ = arguments
    return _outputs((tokens, expert_ids, weights, scales), ranks, max_tokens)


@torch.library.custom_op("mscc::moe_combine", mutates_args=())
def _combine(
    results: Tensor,
    routes: Tensor,
    link: Tensor | None,
    token_count: int,
    contents: int,
    group_name: str,
) -> Tensor:
    return run_combine(group_named(group_name), results, routes, token_count, contents)


@_combine.register_fake
def _(results: Tensor, routes: Tensor, link: Tensor | None, token_count: int, *_: Any) -> Tensor:
    return results.new_empty(token_count, results.shape[2])


@torch.library.custom_op("mscc::moe_dispatch_again", mutates_args=())
def _dispatch_again(rows: Tensor, routes: Tensor, max_tokens: int, group_name: str) -> Tensor:
    out = rows.new_empty(routes.shape[1], max_tokens, rows.shape[1])
    backend_for(group_named(group_name), rows.device)._follow_routes(
        rows, out, routes, False, RESULTS
    )
    return out


@_dispatch_again.register_fake
def _(rows: Tensor, routes: Tensor, max_tokens: int, group_name: str) -> Tensor:
    return rows.new_empty(routes.shape[1], max_tokens, rows.shape[1])


def _after_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    _, expert_ids, _, _, _, routes, _ = output
    ctx.save_for_backward(expert_ids, routes)
    ctx.token_count, ctx.group_name = inputs[0].shape[0], inputs[-1]


def _dispatch_backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    of_tokens, _, of_weights, of_scales, *_ = gradients
    expert_ids, routes = ctx.saved_tensors

    def home(number: int, gradient: Tensor, contents: int) -> Tensor | None:
        if not ctx.needs_input_grad[number]:
            return None
        wide = gradient if gradient.dtype in FLOATS else gradient.bfloat16()
        total: Tensor = _combine(wide, routes, None, ctx.token_count, contents, ctx.group_name)
        return total.to(gradient.dtype)

    ours = of_weights.where(expert_ids >= 0, 0)
    return (
        home(0, of_tokens, TOKEN_GRADIENTS),
        None,
        home(2, ours, WEIGHT_GRADIENTS),
        home(3, of_scales, SCALE_GRADIENTS),
        *[None] * 6,
    )


def _after_following(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, routes, *_, ctx.group_name = inputs
    ctx.save_for_backward(routes)
    ctx.row_count = rows.shape[-2]


def _combine_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_results = _dispatch_again(gradient, *ctx.saved_tensors, ctx.row_count, ctx.group_name)
    of_link = gradient.new_empty(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
    return of_results, None, of_link, None, None, None


def _dispatch_again_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_rows = _combine(gradient, *ctx.saved_tensors, None, ctx.row_count, RESULTS, ctx.group_name)
    return of_rows, None, None, None


_dispatch.register_autograd(_dispatch_backward, setup_context=_after_dispatch)
_combine.register_autograd(_combine_backward, setup_context=_after_following)
_dispatch_again.register_autograd(_dispatch_again_backward, setup_context=_after_following)
for _operator in (_dispatch, _combine, _dispatch_again):
    _operator.register_effect(EffectType.ORDERED)
