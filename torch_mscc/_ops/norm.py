"""One call of the fused norm: checks its tensors, makes its outputs, and runs it."""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_mscc._errors import ArgumentError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn


class Sharding(enum.IntEnum):
    """mscc_norm_sharding"""

    ALL_ROWS = 0
    OWN_ROWS = 1
    GATHERED_ROWS = 2


def expect(
    call: str, name: str, tensor: object, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"mscc: {call}: {name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ArgumentError(
            f"mscc: {call}: {name} has shape {list(tensor.shape)}; with an input of shape "
            f"{list(like.shape)} it must have {list(shape)}"
        )
    if tensor.dtype != dtype:
        raise ArgumentError(f"mscc: {call}: {name} has dtype {tensor.dtype}; it must have {dtype}")
    if tensor.device != like.device:
        raise ArgumentError(
            f"mscc: {call}: {name} is on device {tensor.device}, but input is on {like.device}"
        )


@dataclass
class Norm:
    input: Tensor
    residual: Tensor | None
    weight: Tensor
    eps: float
    weight_bias: float
    ranks: int
    sharding: int = Sharding.ALL_ROWS.value
    fp8: bool = False
    scale: Tensor | None = None

    @property
    def name(self) -> str:
        first = "reduce_scatter" if self.sharding else "all_reduce"
        return f"{first}_rms_norm{'_fp8' if self.fp8 else ''}"

    @property
    def own_shape(self) -> tuple[int, ...]:
        rows, *rest = self.input.shape
        return (rows // self.ranks if self.sharding else rows, *rest)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.own_shape if self.sharding == Sharding.OWN_ROWS else tuple(self.input.shape)

    @property
    def out_dtype(self) -> torch.dtype:
        return FP8 if self.fp8 else self.input.dtype

    def check(self, out: Tensor | None = None, residual_out: Tensor | None = None) -> None:
        call, given = self.name, self.input
        if not isinstance(given, Tensor):
            raise TypeError(f"mscc: {call}: input must be a tensor, not a {type(given).__name__}")
        for name, number in (("eps", self.eps), ("weight_bias", self.weight_bias)):
            if number is None or isinstance(number, str | Tensor):
                raise TypeError(
                    f"mscc: {call}: {name} must be a number, not {type(number).__name__}"
                )
        if given.dtype not in FLOATS:
            raise ArgumentError(
                f"mscc: {call}: input has dtype {given.dtype}; "
                "it must be bfloat16, float16 or float32"
            )
        if given.dim() < (2 if self.sharding else 1) or given.shape[-1] == 0:
            raise ArgumentError(
                f"mscc: {call}: input has shape {list(given.shape)}; it must be [tokens, width], "
                "with a width of at least 1"
            )
        if self.sharding and given.shape[0] % self.ranks != 0:
            raise ArgumentError(
                f"mscc: {call}: input has {given.shape[0]} tokens, which do not divide among "
                f"{self.ranks} ranks; pad it"
            )
        is_wide = isinstance(self.weight, Tensor) and self.weight.dtype == torch.float32
        weight_dtype = torch.float32 if is_wide else given.dtype
        expect(call, "weight", self.weight, (given.shape[-1],), weight_dtype, given)
        if self.residual is not None:
            expect(call, "residual", self.residual, self.own_shape, given.dtype, given)
        if self.scale is not None:
            dims = self.scale.dim() if isinstance(self.scale, Tensor) else 0
            expect(call, "scale", self.scale, (1,) * dims, torch.float32, given)
        if out is not None:
            expect(call, "out", out, self.out_shape, self.out_dtype, given)
        if residual_out is not None:
            expect(call, "residual_out", residual_out, self.own_shape, given.dtype, given)

    def outputs(
        self, out: Tensor | None = None, residual_out: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Makes those that are not given. The last is the tokens' scales."""
        new = self.input.new_empty
        has_scales = self.fp8 and self.scale is None
        return (
            new(self.out_shape, dtype=self.out_dtype) if out is None else out,
            new(self.own_shape) if residual_out is None else residual_out,
            new((*self.out_shape[:-1], 1), dtype=torch.float32) if has_scales else None,
        )

    def run(
        self, backend: Any, out: Tensor | None = None, residual_out: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        out, residual_out, scales = self.outputs(out, residual_out)
        tensors = (self.input, self.residual, self.weight, out, residual_out, self.scale, scales)
        backend._rms_norm(*tensors, self.sharding, self.eps, self.weight_bias)
        return out, residual_out, scales
