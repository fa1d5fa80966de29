"""Events from the workers to the driver, while the job runs."""

from roundel import _pickling
from roundel._comm.channel import Message
from roundel._comm.member import Member
from roundel._job.link import Link

_link: Link | Member | None = None


def send(event: object) -> bool:
    """Deliver `event` to the driver's `on_event`, in order. Return False if the driver cannot be reached."""
    link = _link
    return link is not None and link.send(Message("event", [_pickling.dumps(event)]))


def ask(event: object) -> bool | None:
    """As `send`, but return whether `on_event` returned true. None if the driver cannot be reached."""
    link = _link
    answer = link and link.ask(Message("question", [_pickling.dumps(event)]))
    return answer["is_true"] if answer else None


def set_link(link: Link | Member | None) -> None:
    global _link
    _link = link
