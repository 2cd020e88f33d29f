"""Dispatch and combine, for a mixture of experts (docs/moe.md)."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_mscc._errors import ArgumentError
from torch_mscc._ops import expert_order, library
from torch_mscc._ops import moe as _operators
from torch_mscc._ops.expert_order import ByExpert
from torch_mscc._ops.norm import FLOATS

__all__ = ["ByExpert", "Dispatched", "Dispatcher"]

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_DTYPES = (*FLOATS, *_FP8, torch.uint8, torch.int8)
_IDS = (torch.int32, torch.int64)


class Dispatched(NamedTuple):
    """What a rank has received: each sender's tokens in their order, and then empty rows. Tensors
    have the dtypes that were given, and are the caller's to keep."""

    tokens: Tensor  # [ranks, max_tokens, hidden]
    expert_ids: Tensor  # [ranks, max_tokens, top_k]; -1 for other ranks' experts and empty rows
    weights: Tensor  # the same shape; 0 where the id is -1
    counts: Tensor  # [ranks], int32
    scales: Tensor | None  # [ranks, max_tokens, ...]

    # For `combine` and `sort_by_expert`.
    routes: Tensor
    link: Tensor
    token_count: int
    experts: int


def _size(name: str, given: int, bits: int) -> int:
    """The limits are those of mscc_moe.h."""
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"mscc: Dispatcher: {name} must be an int, not {type(given).__name__}")
    if not 1 <= given < 2**bits:
        raise ArgumentError(
            f"mscc: Dispatcher: {name} is {given}; it must be from 1 to {2**bits - 1}"
        )
    return operator.index(given)


class Dispatcher:
    """Sends tokens to the ranks that have their experts, and sums the results that come back.

    Experts are dealt to the ranks of `group` in equal, consecutive runs, and `local_experts` has
    this rank's. A dispatcher holds no memory, and making one is no collective. Without
    `zero_empty_rows`, the empty rows of `Dispatched.tokens` may hold anything, NaN too."""

    def __init__(
        self,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int = "cuda",
        group: dist.ProcessGroup | None = None,
        *,
        zero_empty_rows: bool = True,
    ) -> None:
        self.experts, self.top_k = _size("experts", experts, 16), _size("top_k", top_k, 8)
        self.hidden = _size("hidden", hidden, 20)
        self.max_tokens = _size("max_tokens", max_tokens, 20)
        self.dtype, self.device = dtype, torch.device(device)
        self.group, self.zero_empty_rows = library.group_or_default(group), bool(zero_empty_rows)
        self.rank, self.ranks = self.group.rank(), self.group.size()
        library.backend_for(self.group, self.device)
        if dtype not in _DTYPES:
            raise ArgumentError(
                f"mscc: Dispatcher: dtype is {dtype}; it must be bfloat16, float16, float32, a "
                "float8, int8 or uint8"
            )
        each, rest = divmod(self.experts, self.ranks)
        if rest:
            raise ArgumentError(
                f"mscc: Dispatcher: {experts} experts do not divide among {self.ranks} ranks"
            )
        self.local_experts = range(self.rank * each, (self.rank + 1) * each)

    def __deepcopy__(self, _memo: object) -> "Dispatcher":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the default group can be found again."""
        group = None if self.group is dist.group.WORLD else self.group
        make = functools.partial(Dispatcher, zero_empty_rows=self.zero_empty_rows)
        sizes = (self.experts, self.top_k, self.hidden, self.max_tokens)
        return make, (*sizes, self.dtype, self.device, group)

    def dispatch(
        self, tokens: Tensor, expert_ids: Tensor, weights: Tensor, scales: Tensor | None = None
    ) -> Dispatched:
        """Takes [T, hidden], [T, top_k] and [T, top_k], where T is from 0 to `max_tokens` and may
        differ between ranks. An id of -1 is skipped.

        Tokens have the dispatcher's dtype, or are float8. `scales` is any [T, ...] that should
        travel beside them."""
        self._expect("dispatch", "tokens", tokens, (None, self.hidden), (self.dtype, *_FP8))
        count = tokens.shape[0]
        self._expect("dispatch", "expert_ids", expert_ids, (count, self.top_k), _IDS)
        self._expect("dispatch", "weights", weights, (count, self.top_k), FLOATS)
        if scales is None:
            flat = tokens.new_empty(count, 0, dtype=torch.uint8)
        else:
            rest = scales.shape[1:] if isinstance(scales, Tensor) else ()
            self._expect("dispatch", "scales", scales, (count, *rest), ())
            flat = scales.reshape(count, math.prod(rest))

        given = (tokens, expert_ids, weights.float(), flat)
        sizes = (self.rank, self.ranks, self.experts, self.max_tokens, self.zero_empty_rows)
        if library.is_traced(*given):
            made = torch.ops.mscc.moe_dispatch(*given, *sizes, library.name_of(self.group))
        else:
            made = _operators.run_dispatch(self.group, given, *sizes)
        rows, ids, got_weights, got_scales, counts, routes, link = made
        shaped = None if scales is None else got_scales.view(self.ranks, self.max_tokens, *rest)
        return Dispatched(
            rows,
            ids,
            got_weights.to(weights.dtype),
            counts,
            shaped,
            routes,
            link,
            count,
            self.experts,
        )

    def combine(self, results: Tensor, got: Dispatched) -> Tensor:
        """Returns [T, hidden]: for each token, the sum of its rows in the `results` of the ranks
        that got it, in rank order, in float32, and rounded once. A token that went nowhere gets
        zeros. `results` is shaped like `got.tokens`, and its empty rows are not used."""
        self._expect_dispatched("combine", got)
        shape = (self.ranks, self.max_tokens, self.hidden)
        self._expect("combine", "results", results, shape, FLOATS)
        if not library.is_traced(results, got.link):
            return _operators.run_combine(self.group, results, got.routes, got.token_count)
        out: Tensor = torch.ops.mscc.moe_combine(
            results,
            got.routes,
            got.link,
            got.token_count,
            _operators.RESULTS,
            library.name_of(self.group),
        )
        return out

    def sort_by_expert(self, got: Dispatched) -> ByExpert:
        """The received rows, once for each of their experts here, for a grouped product."""
        self._expect_dispatched("sort_by_expert", got)
        if got.experts != self.experts:
            raise ArgumentError(
                f"mscc: sort_by_expert: got is from a dispatch to {got.experts} experts, but this "
                f"has {self.experts}"
            )
        return expert_order.sort_by_expert(
            got.tokens, got.scales, got.expert_ids, got.weights, self.local_experts
        )

    def _expect_dispatched(self, call: str, got: object) -> None:
        if not isinstance(got, Dispatched):
            raise TypeError(
                f"mscc: {call}: got must be what dispatch returned, not a {type(got).__name__}"
            )
        ranks, max_tokens, _ = got.expert_ids.shape
        if (ranks, max_tokens) != (self.ranks, self.max_tokens):
            raise ArgumentError(
                f"mscc: {call}: got is from a dispatch among {ranks} ranks with max_tokens "
                f"{max_tokens}, but this has {self.ranks} and {self.max_tokens}"
            )

    def _expect(
        self,
        call: str,
        name: str,
        tensor: object,
        shape: tuple[int | None, ...],
        dtypes: tuple[torch.dtype, ...],
    ) -> None:
        """None is any size, and no `dtypes` any dtype."""
        what = f"mscc: {call}: {name}"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{what} must be a tensor, not a {type(tensor).__name__}")
        if tensor.dim() != len(shape) or any(
            size is not None and size != actual
            for size, actual in zip(shape, tensor.shape, strict=True)
        ):
            wanted = ", ".join("tokens" if size is None else str(size) for size in shape)
            raise ArgumentError(f"{what} has shape {list(tensor.shape)}; it must have [{wanted}]")
        if dtypes and tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dict.fromkeys(dtypes)))
            raise ArgumentError(f"{what} has dtype {tensor.dtype}; it must have {wanted}")
        device = tensor.device
        if device.type != self.device.type or self.device.index not in (None, device.index or 0):
            raise ArgumentError(f"{what} is on {device}, but the dispatcher is for {self.device}")
