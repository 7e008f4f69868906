"""The uneven collectives with which data-parallel ranks share their experts."""

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    """`sizes` are the rows of each rank. vLLM calls these with `dim` 0 only."""

    def all_gatherv(self, input_: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
        return [self._gather(part, sizes) for part in input_]

    def reduce_scatterv(self, input_: Tensor, dim: int, sizes: list[int]) -> Tensor:
        total = input_.double()  # So that the order of the ranks does not show in the rounding.
        dist.all_reduce(total, group=self.device_group)
        return total.split(sizes)[self.rank_in_group].to(input_.dtype)

    def _gather(self, part: Tensor, sizes: list[int]) -> Tensor:
        padded = part.new_zeros(max(sizes), *part.shape[1:])
        padded[: len(part)] = part
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=self.device_group)
        return torch.cat([one[:size] for one, size in zip(parts, sizes, strict=True)])
