"""Received rows in the order of their experts. Shapes are static, and the host never waits."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_mscc._errors import ArgumentError


class ByExpert(NamedTuple):
    """A row for each of the `ranks * max_tokens * top_k` ids that a rank gets. Those of its own
    experts come first, by expert and then in the order in which they came. The rest are zeros."""

    tokens: Tensor  # [rows, hidden]
    scales: Tensor | None
    offsets: Tensor  # int32: where each expert's rows end, as torch's grouped products take it
    places: Tensor  # [ranks, max_tokens, top_k]: each id's row
    weights: Tensor  # [ranks, max_tokens, top_k]

    def unsort(self, outputs: Tensor) -> Tensor:
        """From the experts' [rows, hidden] to the results for `combine`. It adds each token's
        weighted outputs in the order of its ids, in float32, and ignores rows of no expert."""
        if outputs.dim() != 2 or outputs.shape[0] != self.tokens.shape[0]:
            raise ArgumentError(
                f"mscc: unsort: outputs has shape {list(outputs.shape)}; it must have "
                f"[{self.tokens.shape[0]}, hidden], with the rows of no expert too"
            )
        terms = outputs[self.places].where((self.places < self.offsets[-1])[..., None], 0)
        total = terms.new_zeros((), dtype=torch.float32)
        for term, weight in zip(terms.unbind(2), self.weights.unbind(2), strict=True):
            total = total + term.float() * weight.float()[..., None]
        return total.to(outputs.dtype)


def _pick(received: Tensor, rows: Tensor, is_used: Tensor) -> Tensor:
    """A grouped product leaves garbage in the gradients of unused rows, which stops here."""

    def pick(values: Tensor) -> Tensor:
        return values.flatten(0, 1)[rows].where(is_used.view(-1, *[1] * (values.dim() - 2)), 0)

    if received.dtype.itemsize > 1:
        return pick(received)
    # torch cannot index every 8-bit dtype, and a view as bytes has no gradient.
    if received.requires_grad:
        return pick(received.bfloat16()).to(received.dtype)
    return pick(received.view(torch.uint8)).view(received.dtype)


def sort_by_expert(
    tokens: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor, experts: range
) -> ByExpert:
    keys, order = ids.flatten().where(ids.flatten() >= 0, experts.stop).sort(stable=True)
    own = torch.arange(experts.start, experts.stop, dtype=keys.dtype, device=keys.device)
    offsets = torch.searchsorted(keys, own, right=True, out_int32=True)
    numbers = torch.arange(order.shape[0], device=order.device)
    places = torch.empty_like(order).scatter(0, order, numbers).view_as(ids)
    rows, is_used = order // ids.shape[-1], keys < experts.stop
    sorted_scales = None if scales is None else _pick(scales, rows, is_used)
    return ByExpert(_pick(tokens, rows, is_used), sorted_scales, offsets, places, weights)
