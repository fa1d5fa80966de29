"""Reducing buckets of gradients while backward still runs.

An early reduction is only a guess that its gradients are final, so it writes to memory of its own. At the
step, a bucket whose gradients changed on any rank is reduced again. The result is therefore that of
reducing everything at the step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from roundel._errors import HorovodInternalError
from roundel._runtime import session
from roundel._runtime.calls import Call, Kind, Submitted, run
from roundel._runtime.ops import Max
from roundel.torch._devices import by_device
from roundel.torch._reducer import Parameters, Reducer, dense_gradient

BUCKET_BYTES = 8 << 20
# After a wrong guess, this many steps make none. A GAN's discriminator would otherwise guess wrong each time.
_CAUTIOUS_STEPS = 16


def worthwhile(params: Parameters, ranks: Sequence[int]) -> bool:
    """Within a host a reduction is work for the very cores that run backward, so nothing is gained."""
    hosts = session.current().group.hosts
    waits_on_hardware = len({hosts[rank] for rank in ranks}) > 1 or not all(param.is_cpu for param in params)
    return waits_on_hardware and sum(param.nbytes for param in params) > BUCKET_BYTES


def plan_buckets(params: Parameters, groups: int | Sequence[Parameters] | None) -> list[Parameters]:
    """Buckets come in the order in which backward usually fills them, the reverse of the parameters'."""
    places = {param: place for place, param in enumerate(reversed(params))}
    buckets: list[list[torch.Tensor]] = []
    if groups is None:
        room = 0
        for param in places:
            if param.nbytes > room:
                buckets.append([])
                room = BUCKET_BYTES
            buckets[-1].append(param)
            room -= param.nbytes
    elif isinstance(groups, int):
        ordered = list(places)
        buckets = [
            ordered[i * len(ordered) // groups : (i + 1) * len(ordered) // groups] for i in range(groups)
        ]
    else:
        buckets = [[param for param in group if param in places] for group in groups]
        listed = {param for bucket in buckets for param in bucket}
        buckets += [[param] for param in places if param not in listed]
    parts = [part for bucket in buckets for part in by_device(bucket)]
    return sorted(parts, key=lambda part: max(places[param] for param in part))


class _Guess(NamedTuple):
    submitted: Submitted
    contexts: list[Any]  # for decompression
    grads: list[torch.Tensor]  # empty for a bucket with a sparse gradient, which is never reduced early
    marks: list[tuple[int, complex]]


class Overlap:
    def __init__(self, reducer: Reducer, buckets: list[Parameters]) -> None:
        self._reducer = reducer
        self._buckets = buckets
        self._bucket_of = {param: number for number, bucket in enumerate(buckets) for param in bucket}
        self._guesses: list[_Guess] = []  # buckets start in order, so that ranks need not negotiate
        self._joins = session.current().joins
        self._cautious_steps = 0
        self.reset()

    def reset(self) -> None:
        self._missing = [len(bucket) for bucket in self._buckets]

    def note_ready(self, param: torch.Tensor) -> None:
        """Called from backward, when the parameter's gradient should be final."""
        self._missing[self._bucket_of[param]] -= 1
        self._forget_before_join()
        while not self._cautious_steps and self._next_is_ready():
            self._start_next()

    def reduce(self, edited: bool) -> None:
        self._forget_before_join()
        early = len(self._guesses)
        while len(self._guesses) < len(self._buckets):
            self._start_next()
        guesses, self._guesses = self._guesses, []
        wrong = [
            not guess.grads or (number < early and (edited or not self._holds(guess, self._buckets[number])))
            for number, guess in enumerate(guesses)
        ]
        misjudged = any(is_wrong and guess.grads for is_wrong, guess in zip(wrong, guesses, strict=True))
        self._cautious_steps = _CAUTIOUS_STEPS if misjudged else max(self._cautious_steps - 1, 0)
        results = [_outputs(guess) for guess in guesses]

        call = self._reducer.call
        redo = torch.tensor(wrong, device="cpu")
        run(Call(Kind.ALLREDUCE, [redo], f"{call.name}.check", call.process_set, in_place=True, op=Max))
        for bucket, guess, outputs, again in zip(self._buckets, guesses, results, redo.tolist(), strict=True):
            if again or outputs is None:
                self._reducer.reduce(bucket)
                continue
            for grad, output, context in zip(guess.grads, outputs, guess.contexts, strict=True):
                grad.detach().copy_(self._reducer.compression.decompress(output, context))

    def abandon(self) -> None:
        """Finish what was started, which every rank must, before the buckets are planned anew."""
        self._forget_before_join()
        while len(self._guesses) < len(self._buckets):
            self._start_next()
        self._discard()

    def _next_is_ready(self) -> bool:
        return len(self._guesses) < len(self._buckets) and self._missing[len(self._guesses)] <= 0

    def _start_next(self) -> None:
        reducer, number = self._reducer, len(self._guesses)
        bucket = self._buckets[number]
        grads = [] if any(map(reducer.is_sparse, bucket)) else [dense_gradient(param) for param in bucket]
        pairs = [reducer.compression.compress(grad.detach()) for grad in grads]
        tensors = [tensor for tensor, _ in pairs] or [torch.empty(0, device="cpu")]
        call = reducer.call._replace(tensors=tensors, name=f"{reducer.call.name}.{number}", in_place=False)
        marks = [_mark_of(grad) for grad in grads]
        self._guesses.append(_Guess(Submitted(call), [context for _, context in pairs], grads, marks))

    def _holds(self, guess: _Guess, bucket: Parameters) -> bool:
        return all(
            param.grad is grad and _mark_of(grad) == mark
            for param, grad, mark in zip(bucket, guess.grads, guess.marks, strict=True)
        )

    def _forget_before_join(self) -> None:
        """A join completes every guess, though the ranks had made different ones."""
        if self._joins != session.current().joins:
            self._joins = session.current().joins
            self._discard()

    def _discard(self) -> None:
        guesses, self._guesses = self._guesses, []
        for guess in guesses:
            _outputs(guess)


def _mark_of(grad: torch.Tensor) -> tuple[int, complex]:
    """Writes through `.data` or by a collective leave the version as it is, so the values are summed too.

    On a GPU, reading the sum would stall backward.
    """
    return grad._version, grad.detach().sum().item() if grad.is_cpu else 0


def _outputs(guess: _Guess) -> list[torch.Tensor] | None:
    try:
        return guess.submitted.wait().tensors
    except HorovodInternalError as error:
        if not error._disagreement:
            raise
        return None  # the second try either settles it, or raises it
