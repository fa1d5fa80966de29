"""Time a float32 sum in place on two ranks, called from Python, beside torch.distributed on Gloo."""

import argparse

import torch
import torch.distributed as dist

import roundel.torch as hvd
from contest import RANKS, micros, on_ranks, print_table, race

SIZES = {
    "4 B": 4,
    "4 KiB": 4 << 10,
    "64 KiB": 64 << 10,
    "1 MiB": 1 << 20,
    "16 MiB": 16 << 20,
    "64 MiB": 64 << 20,
}


def measure(size: int, turns: int) -> dict[str, float]:
    tensor = torch.empty(size // 4)
    contenders = {
        "Roundel": lambda: hvd.allreduce_(tensor, op=hvd.Sum),
        "Gloo": lambda: dist.all_reduce(tensor),
    }
    pattern = torch.arange(len(tensor)) % 1000.0
    for name, work in contenders.items():
        tensor.copy_(pattern * (hvd.rank() + 1))
        work()
        assert torch.equal(tensor, pattern * sum(range(RANKS + 1))), f"{name} gave a wrong sum"
    tensor.zero_()  # so that repeated sums stay finite
    return race(contenders, turns, turn_seconds=0.1)


def measure_all(turns: int) -> dict[str, dict[str, float]]:
    return {label: measure(size, turns) for label, size in SIZES.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    results = on_ranks(measure_all, parser.parse_args().turns)
    print_table(
        ["Size", "Roundel, µs", "Gloo, µs", "Speed-up"],
        (
            [
                label,
                micros(times["Roundel"]),
                micros(times["Gloo"]),
                f"{times['Gloo'] / times['Roundel']:.1f}x",
            ]
            for label, times in results.items()
        ),
    )


if __name__ == "__main__":
    main()
