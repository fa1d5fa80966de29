"""Making sure that ranks list the same things, where a collective pairs them up by position alone."""

import itertools
import json
import zlib

import torch

from roundel._comm.calls import Call, Kind, run
from roundel._comm.process_sets import ProcessSet, native_of
from roundel._errors import HorovodInternalError


def require_same(what: str, items: list[str], process_set: ProcessSet) -> None:
    """Raise on every member, with each rank's first differing item. A rank that has joined has no say."""
    text = json.dumps(items).encode()
    try:
        run(Call(Kind.ALLREDUCE, [torch.empty(0, zlib.crc32(text), device="cpu")], what, process_set))
    except HorovodInternalError as error:
        if not error._disagreement:
            raise
        mine = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        (everyones,), sizes = run(Call(Kind.ALLGATHER, [mine], what, process_set))
        parts = zip(native_of(process_set).ranks, everyones.split(sizes), strict=True)
        lists = {rank: json.loads(bytes(part.tolist())) for rank, part in parts if len(part)}
        row = next(
            row for row in itertools.zip_longest(*lists.values(), fillvalue="no more") if len(set(row)) > 1
        )
        found = "; ".join(f"rank {rank}: {item}" for rank, item in zip(lists, row, strict=True))
        raise HorovodInternalError(f"ranks disagree on the {what} ({found})") from None
