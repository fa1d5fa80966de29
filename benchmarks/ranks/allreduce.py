"""A float32 sum in place."""

import numpy as np

from ranks.job import TimedJob


class Job(TimedJob):
    def prepare(self, kind: str, size: int) -> None:
        """Make the work named `kind`, on a "tensor" or an "array" of `size` bytes, and check its result."""
        pattern = np.resize(np.arange(1, 1010, dtype=np.float32), size // 4)
        data = pattern * (self.group.rank + 1)
        if kind == "tensor":
            import torch

            data = torch.tensor(data, device=self.device)
        work = self.works[kind] = self.group.summing(data)

        work()
        pattern *= sum(range(self.group.size + 1))
        if not np.array_equal(data.cpu() if kind == "tensor" else data, pattern):
            raise RuntimeError(f"{self.group.library} gave a wrong sum of {size} bytes")
        data[:] = 0  # so that repeated sums stay finite
