"""Horovod's elastic sampler."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from roundel._comm import session

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """Divides among the ranks those indices of an epoch that `record_batch` has not counted yet.

    Keep it in a `TorchState`, and call `set_epoch` at the end of each epoch. The first indices that are left
    are repeated until every rank has as many.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Begin this epoch, with all its indices."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count one batch of this size on every rank."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and how many of its indices have been counted."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Undo `state_dict`, and call `reset`."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divide what is left among the ranks as they now are."""
        self.rank, self.num_replicas = session.rank(), session.size()
        indices = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(indices)
        self.remaining_indices: list[int] = indices[self.processed_num :]

    def __len__(self) -> int:
        return math.ceil(len(self.remaining_indices) / self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        padded = itertools.cycle(self.remaining_indices)
        return itertools.islice(padded, self.rank, len(self) * self.num_replicas, self.num_replicas)
