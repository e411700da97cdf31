"""The processes that `torchrun` starts. Without it, the team is this process alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1
    neighbours: int = 1  # the processes on this machine, this one included

    @property
    def leads(self) -> bool:
        """Only the first process writes and speaks."""
        return self.rank == 0

    def share(self, model: nn.Module) -> nn.Module:
        """The model, with gradients that are averaged over the team."""
        return model if self.size == 1 else nn.parallel.DistributedDataParallel(model)

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes, each of which must call this."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values


@contextmanager
def join_team(device_type: str) -> Iterator[Team]:
    if not distributed.is_torchelastic_launched():
        yield Team(torch.device(device_type))
        return
    device = torch.device(device_type)
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device_type == "cuda" else "gloo")
    try:
        yield Team(
            device, distributed.get_rank(), distributed.get_world_size(), int(os.environ["LOCAL_WORLD_SIZE"])
        )
    finally:
        distributed.destroy_process_group()
