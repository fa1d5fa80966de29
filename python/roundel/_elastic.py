"""The refusal behind every name of Horovod's elastic training."""

from typing import Any, NoReturn


def refuse(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} belongs to elastic training, which Roundel does not have yet. "
        "Use a fixed number of ranks, and restart from a checkpoint after a failure."
    )


class Refused:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse(type(self).__name__)
