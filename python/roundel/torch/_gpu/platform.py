"""All that is particular to CUDA. Tests put another platform in its place, and run the rest unchanged."""

import contextlib
from pathlib import Path
from typing import Any

import torch


class Cuda:
    def new_stream(self, device: torch.device) -> Any:
        return torch.cuda.Stream(device, priority=-1)  # communication should not queue behind backward

    def current_stream(self, device: torch.device) -> Any:
        return torch.cuda.current_stream(device)

    def using(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        """Make the stream current, and its device too, which on a background thread would be the first."""
        stack = contextlib.ExitStack()
        stack.enter_context(torch.cuda.device(stream.device))
        stack.enter_context(torch.cuda.stream(stream))
        return stack

    def pinned_like(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)

    def new_future(self, device: torch.device) -> torch.futures.Future[Any]:
        return torch.futures.Future(devices=[device])

    def identity(self, device: torch.device) -> str | None:
        """Return what tells this GPU from all others, however it is numbered. Without NCCL, None."""
        if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
            return None
        # NCCL goes by the place on the bus, which the slices of one GPU share though their UUIDs differ.
        gpu: Any = torch.cuda.get_device_properties(device)
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{machine} {gpu.pci_domain_id}:{gpu.pci_bus_id}:{gpu.pci_device_id}"

    def connect(self, store: Any, rank: int, size: int) -> Any:
        """Return a torch backend that is no part of the program's own `torch.distributed` world."""
        nccl: Any = torch.distributed.ProcessGroupNCCL
        return nccl(store, rank, size, nccl.Options(is_high_priority_stream=True))


PLATFORMS = {"cuda": Cuda()}
