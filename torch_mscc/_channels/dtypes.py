"""mscc_dtype and mscc_reduction."""

import enum

import torch

from torch_mscc._errors import ArgumentError


class DataType(enum.Enum):
    """The members have the names of torch's dtypes."""

    uint8 = 0
    int8 = 1
    uint16 = 2
    int16 = 3
    uint32 = 4
    int32 = 5
    uint64 = 6
    int64 = 7
    bool = 8
    float16 = 9
    bfloat16 = 10
    float32 = 11
    float64 = 12
    float8_e4m3fn = 13
    float8_e5m2 = 14
    float8_e4m3fnuz = 15
    float8_e5m2fnuz = 16
    complex32 = 17
    complex64 = 18
    complex128 = 19

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.name)
        return dtype

    @property
    def itemsize(self) -> int:
        return self.torch_dtype.itemsize


class ReduceOp(enum.Enum):
    """NOP is for collectives that only move data."""

    NOP = -1
    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 6
    BOR = 7
    BXOR = 8


Like = DataType | torch.dtype | str


def data_type(dtype: Like) -> DataType:
    if isinstance(dtype, DataType):
        return dtype
    try:
        return DataType[str(dtype).removeprefix("torch.")]
    except KeyError:
        names = ", ".join(DataType.__members__)
        raise ArgumentError(f"mscc: the dtype {dtype!r} is none of {names}") from None


def reduce_op(op: ReduceOp | torch.distributed.ReduceOp.RedOpType) -> ReduceOp:
    try:
        return ReduceOp[getattr(op, "name", "")]
    except KeyError:
        raise ArgumentError(f"mscc: op is {op!r}, but must be a ReduceOp") from None
