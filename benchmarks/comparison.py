"""How the end-to-end workloads check their results."""

import torch
from torch import Tensor

from torch_mscc._bench.agreement import Unable

TOLERANCES = {torch.bfloat16: 0.05, torch.float32: 0.001}


def require_close(actual: Tensor, expected: Tensor) -> None:
    """Contenders add in different orders and precisions, so bits may differ."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error < TOLERANCES[actual.dtype]:
        raise Unable(f"its result is wrong, by {error:.1%}")
