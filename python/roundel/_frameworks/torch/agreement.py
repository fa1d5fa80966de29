"""Keeping the ranks' weights equal where more than the averaged gradient changes them."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel._comm.objects import allgather_object, broadcast_object
from roundel._comm.state import rank, size
from roundel._frameworks.torch import optimizers
from roundel.torch import broadcast_parameters

_WORDS = {1: torch.uint8, 2: torch.int16}  # by the size of an element; larger ones are read as int32


def weights_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the model's parameters by name, and the others that the optimizer trains."""
    named: dict[str, Tensor] = dict(model.named_parameters())
    known = set(named.values())
    others = [weight for weight in optimizers.weights_of(optimizer) if weight not in known]
    named |= {f"the optimizer's own {i}": weight for i, weight in enumerate(others)}
    return {name: weight for name, weight in named.items() if not nn.parameter.is_lazy(weight)}


def digests(weights: Mapping[str, Tensor]) -> dict[str, int]:
    """Return a sum of each weight's bits, which does not depend on the order of its terms."""
    found = {}
    for name, weight in weights.items():
        values = weight.detach().to_dense().resolve_conj().reshape(-1).contiguous()
        words = values.view(_WORDS.get(values.element_size(), torch.int32))
        found[name] = int(words.sum(dtype=words.dtype))
    return found


def equalize(weights: Mapping[str, Tensor]) -> list[str]:
    """Give every rank rank 0's values. Return the names of the weights that differed. Collective."""
    if size() == 1:
        return []
    first, *others = allgather_object(digests(weights))
    for other, theirs in enumerate(others, 1):
        if missing := first.keys() ^ theirs.keys():
            raise RuntimeError(
                f"only one of ranks 0 and {other} has the parameter {min(missing)!r}: "
                "every rank must add the same parameters at the same step"
            )
    differing = [name for name in first if any(theirs[name] != first[name] for theirs in others)]
    copy_from_first({name: weights[name] for name in differing})
    return differing


@torch.no_grad()
def copy_from_first(weights: Mapping[str, Tensor]) -> None:
    if dense := {name: weight for name, weight in weights.items() if weight.layout is torch.strided}:
        broadcast_parameters(dense, root_rank=0)
    if sparse := {name: weight.detach().cpu() for name, weight in weights.items() if name not in dense}:
        for name, value in broadcast_object(sparse).items():
            weights[name].copy_(value)


def renormed_tables(model: nn.Module) -> dict[str, Any]:
    """Return the embeddings with `max_norm`, whose forward shrinks the rows that it reads."""
    kinds = nn.Embedding | nn.EmbeddingBag
    tables = {name: each for name, each in model.named_modules() if isinstance(each, kinds)}
    return {name: table for name, table in tables.items() if table.max_norm is not None and size() > 1}


@contextlib.contextmanager
def renorming_alike(tables: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards, shrink the rows that only other ranks have read. Collective."""

    def norms(table: Any) -> Tensor:
        return torch.linalg.vector_norm(table.weight.detach(), table.norm_type, dim=1)  # type: ignore[no-any-return]

    before = [norms(table) for table in tables.values()]
    yield
    for table, old in zip(tables.values(), before, strict=True):
        shrunk = allgather_object((norms(table) != old).nonzero().flatten().tolist())
        if rows := sorted(set().union(*shrunk) - set(shrunk[rank()])):
            weight = table.weight.detach()
            torch.embedding_renorm_(
                weight, torch.tensor(rows).to(weight.device), table.max_norm, table.norm_type
            )
