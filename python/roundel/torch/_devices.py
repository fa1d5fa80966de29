"""Splitting a group of tensors, since one collective works on one device."""

from collections.abc import Iterable

import torch


def by_device(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The groups come in the order of their first tensors, which ranks with different GPUs agree on."""
    groups: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.device, []).append(tensor)
    return list(groups.values())
