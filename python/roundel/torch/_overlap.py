"""Reducing buckets of gradients while backward still runs.

An early reduction is only a guess that its gradients are final, so it writes to memory of its own. At the
step, a bucket whose gradients changed on any rank is reduced again. The result is therefore that of
reducing everything at the step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from roundel._comm import session
from roundel._comm.calls import Call, Kind, Submitted, run
from roundel._comm.ops import Max
from roundel._errors import HorovodInternalError
from roundel.torch._compiling import uncompiled
from roundel.torch._devices import by_device
from roundel.torch._reducer import Packed, Parameters, Reducer

BUCKET_BYTES = 8 << 20
# After a wrong guess, this many steps make none. A GAN's discriminator would otherwise guess wrong each time.
_CAUTIOUS_STEPS = 16
_RUN = 1021  # values in each sum of a fingerprint; a prime, so that no sum covers just whole rows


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


class _Marks(NamedTuple):
    """What tells whether a bucket's gradients have changed."""

    grads: list[torch.Tensor | None]
    versions: list[int]
    fingerprint: torch.Tensor

    @classmethod
    def of(cls, bucket: Parameters) -> "_Marks":
        grads = [param.grad for param in bucket]
        dense = [grad for grad in grads if grad is not None and not grad.is_sparse]
        return cls(grads, [grad._version for grad in dense], _fingerprint(dense))

    def hold_for(self, bucket: Parameters) -> bool:
        if any(param.grad is not grad for param, grad in zip(bucket, self.grads, strict=True)):
            return False
        now = _Marks.of(bucket)
        return now.versions == self.versions and torch.equal(now.fingerprint, self.fingerprint)


class _Guess(NamedTuple):
    submitted: Submitted
    packed: Packed | None  # none for a bucket with a sparse gradient, which is never reduced early
    marks: _Marks | None  # none for one that started at the step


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
        self._missing = [set(bucket) for bucket in self._buckets]

    @uncompiled
    def note_ready(self, param: torch.Tensor) -> None:
        """Called from backward, when the parameter's gradient should be final."""
        self._missing[self._bucket_of[param]].discard(param)
        self._forget_before_join()
        while not self._cautious_steps and self._next_is_ready():
            self._start_next(early=True)

    def reduce(self) -> None:
        self._start_rest()
        guesses, self._guesses = self._guesses, []
        stale = [
            guess.marks is not None and not guess.marks.hold_for(bucket)
            for guess, bucket in zip(guesses, self._buckets, strict=True)
        ]
        wrong = [is_stale or guess.packed is None for is_stale, guess in zip(stale, guesses, strict=True)]
        self._cautious_steps = _CAUTIOUS_STEPS if any(stale) else max(self._cautious_steps - 1, 0)
        results = [_outputs(guess) for guess in guesses]

        call = self._reducer.call
        redo = torch.tensor(wrong, device="cpu")
        run(Call(Kind.ALLREDUCE, [redo], f"{call.name}.check", call.process_set, in_place=True, op=Max))
        for bucket, guess, outputs, again in zip(self._buckets, guesses, results, redo.tolist(), strict=True):
            if again or outputs is None or guess.packed is None:
                self._reducer.reduce(bucket)
            else:
                self._reducer.unpack(guess.packed, outputs)

    def abandon(self) -> None:
        """Finish what was started, which every rank must, before the buckets are planned anew."""
        self._start_rest()
        self._discard()

    def _next_is_ready(self) -> bool:
        return len(self._guesses) < len(self._buckets) and not self._missing[len(self._guesses)]

    def _start_rest(self) -> None:
        self._forget_before_join()
        while len(self._guesses) < len(self._buckets):
            self._start_next(early=False)

    @torch.no_grad()
    def _start_next(self, early: bool) -> None:
        reducer, number = self._reducer, len(self._guesses)
        bucket = self._buckets[number]
        packed = None if any(map(reducer.is_sparse, bucket)) else reducer.pack(bucket)
        tensors = packed.tensors if packed else [torch.empty(0, device="cpu")]
        call = reducer.call._replace(tensors=tensors, name=f"{reducer.call.name}.{number}", in_place=False)
        marks = _Marks.of(bucket) if early and packed else None
        self._guesses.append(_Guess(Submitted(call), packed, marks))

    def _forget_before_join(self) -> None:
        """A join completes every guess, though the ranks had made different ones."""
        if self._joins != session.current().joins:
            self._joins = session.current().joins
            self._discard()

    def _discard(self) -> None:
        guesses, self._guesses = self._guesses, []
        for guess in guesses:
            _outputs(guess)


@torch.no_grad()
def _fingerprint(grads: list[torch.Tensor]) -> torch.Tensor:
    """Return sums over runs of the values. They stay on their device, so backward is not held up.

    `GradScaler.unscale_`, a write through `.data` and a collective all leave a tensor's version as it is.
    """
    if not grads:
        return torch.empty(0, device="cpu")
    vectors = [grad.reshape(-1) for grad in grads]
    if not grads[0].is_cpu:  # a launch costs more than a copy on the device
        vectors = [torch.cat(vectors)]
    parts = []
    for vector in vectors:
        runs, rest = vector.tensor_split([len(vector) - len(vector) % _RUN])
        parts += [runs.view(-1, _RUN).sum(1, dtype=torch.promote_types(vector.dtype, torch.float32)), rest]
    return torch.cat(parts)


def _outputs(guess: _Guess) -> list[torch.Tensor] | None:
    try:
        return guess.submitted.wait().tensors
    except HorovodInternalError as error:
        if not error._disagreement:
            raise
        return None  # the second try either settles it, or raises it
