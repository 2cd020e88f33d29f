"""vLLM's device communicators, on a process group of ours."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators import pynccl
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.logger import init_logger

from torch_mscc._engines import collectives

_logger = init_logger("vllm.torch_mscc")  # vLLM prints only the loggers under its own name


class _Collectives(DeviceCommunicatorBase):  # type: ignore[misc]
    """Comes before vLLM's class for the device, which still sets up MoE layers' all-to-all."""

    def __init__(
        self,
        cpu_group: dist.ProcessGroup,
        device: torch.device | None = None,
        device_group: dist.ProcessGroup | None = None,
        unique_name: str = "",
        **options: Any,
    ) -> None:
        collectives.require_ours(device_group, unique_name)
        # vLLM gives groups named "tp" or "pp" kernels of its own, and every CUDA group NCCL.
        name = f"mscc {unique_name}" if unique_name.startswith(("tp", "pp")) else unique_name
        with mock.patch.object(pynccl, "PyNcclCommunicator", lambda **_: None):
            super().__init__(cpu_group, device, device_group, name, **options)
        self.unique_name = unique_name
        _logger.info("torch_mscc serves group %s", unique_name)

    def _log_all_reduce_backend_selection(self) -> None:
        """It would list none."""

    # The base class calls torch.distributed on our group.
    all_gather = DeviceCommunicatorBase.all_gather
    broadcast = DeviceCommunicatorBase.broadcast
    reduce_scatter = DeviceCommunicatorBase.reduce_scatter

    @property
    def supports_sharded_sequential_sampling(self) -> bool:
        return bool(self.device.type == "cuda")

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        return collectives.all_reduce(input_, self.device_group)

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: Sequence[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if dim != 0:
            raise NotImplementedError(f"all_gatherv gathers along dimension 0, not {dim}")

        def gather(rows: torch.Tensor) -> torch.Tensor:
            count = sum(sizes) if sizes else len(rows) * self.world_size
            output = rows.new_empty(count, *rows.shape[1:])
            collectives.all_gather_rows(output, rows, sizes, self.device_group)
            return output

        return gather(input_) if isinstance(input_, torch.Tensor) else list(map(gather, input_))

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: Sequence[int] | None = None
    ) -> torch.Tensor:
        shape = list(input_.shape)
        shape[dim] = sizes[self.rank_in_group] if sizes else shape[dim] // self.world_size
        return self.reduce_scatterv_into_output(input_, input_.new_empty(shape), dim, sizes)

    def reduce_scatterv_into_output(
        self,
        input_: torch.Tensor,
        output: torch.Tensor,
        dim: int = -1,
        sizes: Sequence[int] | None = None,
    ) -> torch.Tensor:
        collectives.reduce_scatter_rows(
            output.movedim(dim, 0), input_.movedim(dim, 0), sizes, self.device_group
        )
        return output


class MsccCpuCommunicator(_Collectives, CpuCommunicator):  # type: ignore[misc]
    pass


class MsccCudaCommunicator(_Collectives, CudaCommunicator):  # type: ignore[misc]
    pass
