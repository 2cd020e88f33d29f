"""Takes the place of SGLang's `PyNcclCommunicator`, on a process group of ours."""

import contextlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from torch_mscc._engines import collectives


class Communicator:
    """Peers are numbered within the group. SGLang enables NCCL's only under graph capture; this one
    is always enabled."""

    available = True
    disabled = False

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank = group.rank()
        self.world_size = group.size()

    def change_state(self, enable: bool | None = None) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def group_start(self) -> None:
        """SGLang groups only all-gathers, which may as well run in turn."""

    def group_end(self) -> None:
        pass

    def all_reduce(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)

    def outplace_all_reduce(self, in_tensor: torch.Tensor) -> torch.Tensor:
        return collectives.all_reduce(in_tensor, self.group)

    def all_gather(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        sizes: Sequence[int] | None = None,
    ) -> None:
        collectives.all_gather_rows(output_tensor, input_tensor, sizes, self.group)

    def reduce_scatter(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        sizes: Sequence[int] | None = None,
    ) -> None:
        collectives.reduce_scatter_rows(output_tensor, input_tensor, sizes, self.group)

    def all_to_all_single(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor) -> None:
        dist.all_to_all_single(output_tensor.view(-1), input_tensor.view(-1), group=self.group)

    def broadcast(self, tensor: torch.Tensor, src: int) -> None:
        dist.broadcast(tensor, group=self.group, group_src=src)

    def send(self, tensor: torch.Tensor, dst: int) -> None:
        dist.send(tensor, group=self.group, group_dst=dst)

    def recv(self, tensor: torch.Tensor, src: int) -> None:
        dist.recv(tensor, group=self.group, group_src=src)
