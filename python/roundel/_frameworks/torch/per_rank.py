"""What differs between the ranks that train one module: devices, random numbers and buffers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.state import rank, size
from roundel._fit import generators
from roundel._fit.devices import choose_gpu
from roundel._fit.fit import Fit
from roundel.torch import broadcast_parameters


def choose_device(use_gpu: bool | None) -> torch.device:
    """Return where this rank trains. Collective."""
    count = torch.cuda.device_count() if use_gpu is not False and torch.cuda.is_available() else 0
    index = choose_gpu(use_gpu, count)
    return torch.device("cpu") if index is None else torch.device("cuda", index)


@contextlib.contextmanager
def using(device: torch.device) -> Iterator[None]:
    """Make `device` current. Spark reuses its workers, so that and the random state are put back after."""
    gpus = [device] if device.type == "cuda" else []
    with torch.cuda.device(device) if gpus else contextlib.nullcontext(), torch.random.fork_rng(gpus):
        yield


def start_generators(fit: Fit, saved: Mapping[str, Any], device: torch.device) -> None:
    """Give this rank random numbers of its own: those of the checkpoint `saved`, if it had the same seed."""
    torch.manual_seed(fit.own_seed)
    generators.seed(fit.own_seed)
    if fit.keeps_generators and len(saved.get("random_states", ())) == size():
        torch.set_rng_state(saved["random_states"][rank()])
        if device.type == "cuda" and "gpu_random_states" in saved:
            torch.cuda.set_rng_state(saved["gpu_random_states"][rank()], device)
        if "other_random_states" in saved:
            others = saved["other_random_states"][rank()].items()
            generators.restore({name: [words.tolist(), *rest] for name, (words, *rest) in others})


def random_states(device: torch.device) -> dict[str, list[Any]]:
    """Return the states of each rank's generators, as a checkpoint has them. Collective."""
    own: dict[str, Any] = {"random_states": torch.get_rng_state().numpy()}
    if device.type == "cuda":
        own["gpu_random_states"] = torch.cuda.get_rng_state(device).numpy()
    everyone = allgather_object((own, generators.state()))
    by_rank: dict[str, list[Any]] = {key: [torch.tensor(each[key]) for each, _ in everyone] for key in own}
    # As lists, these 1,249 numbers for each rank would be most of the time that a small checkpoint takes.
    by_rank["other_random_states"] = [
        {name: [torch.tensor(words), *rest] for name, (words, *rest) in others.items()}
        for _, others in everyone
    ]
    return by_rank


def stored_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return those in the state dict. The others are caches, whose shapes may differ between ranks."""
    stored = model.state_dict().keys()
    buffers = model.named_buffers()
    return {name: buffer for name, buffer in buffers if name in stored and not nn.parameter.is_lazy(buffer)}


@torch.no_grad()
def load_buffers(model: nn.Module, saved: Mapping[str, torch.Tensor]) -> None:
    for name, buffer in stored_buffers(model).items():
        if buffer.shape == saved[name].shape and buffer.layout is torch.strided:
            buffer.copy_(saved[name])
        else:
            buffer.data = saved[name].to(buffer.device)


def synchronize_buffers(model: nn.Module, own_rows: int) -> None:
    """Copy them from the rank with the most rows. Not every buffer can be averaged. Collective."""
    buffers = stored_buffers(model)
    if size() == 1:
        return
    # A buffer may be sparse, or have grown to another size on each rank.
    own = {name: _is_dense(each) and (each.dtype, each.shape) for name, each in buffers.items()}
    rows, shapes = zip(*allgather_object((own_rows, own)), strict=True)
    root = rows.index(max(rows))
    alike = {name for name, shape in own.items() if shape and all(of.get(name) == shape for of in shapes)}
    if alike:
        broadcast_parameters({name: buffers[name] for name in alike}, root_rank=root)
    if shapes[root].keys() != alike:
        others = {name: each.cpu() for name, each in buffers.items() if name not in alike}
        for name, value in broadcast_object(others, root).items():
            if rank() != root:
                owner, _, last = name.rpartition(".")
                device = buffers[name].device if name in buffers else next(model.parameters(), value).device
                model.get_submodule(owner)._buffers[last] = value.to(device)


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized
