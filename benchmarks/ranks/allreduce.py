"""A sum in place."""

import numpy as np

from ranks.job import TimedJob


class Job(TimedJob):
    def prepare(self, kind: str, size: int) -> None:
        """Make the work named `kind`, on `size` bytes, and check its result.

        It is a float32 "tensor" or "array", or a tensor of "float16" or "bfloat16".
        """
        is_half = kind.endswith("16")
        pattern = np.resize(
            np.arange(1, 62 if is_half else 1010, dtype=np.float32), size // (2 if is_half else 4)
        )
        data = pattern * (self.group.rank + 1)
        if kind != "array":
            import torch

            data = torch.tensor(data, device=self.device, dtype=getattr(torch, kind) if is_half else None)
        work = self.works[kind] = self.group.summing(data)

        work()
        pattern *= sum(range(self.group.size + 1))
        if not np.array_equal(data if kind == "array" else data.cpu().float(), pattern):
            raise RuntimeError(f"{self.group.library} gave a wrong sum of {size} bytes")
        data[:] = 0  # so that repeated sums stay finite
