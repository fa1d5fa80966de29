"""The bridge to Keras's torch backend, whose tensors the collectives take as they are."""

from typing import Any

import torch

from roundel._comm.calls import Call, adapter_of
from roundel.keras._bridge import Bridge
from roundel.torch import _probes
from roundel.torch._compiling import uncompiled


class TorchBridge(Bridge):
    @uncompiled
    def run(self, call: Call, is_weighted: bool = False) -> list[Any]:
        return adapter_of(call.tensors).run_differentiably(call).tensors

    def zeros(self, variable: Any) -> torch.Tensor:
        return torch.zeros_like(variable.value)

    def flags(self, values: list[bool], beside: torch.Tensor) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=beside.device)

    def dense(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient.to_dense() if gradient.is_sparse else gradient

    def builds(self) -> tuple[bool, bool, int]:
        return _probes.cuda_built(), _probes.rocm_built(), _probes.nccl_built()
