"""Lightning's view of the ranks."""

from roundel._comm import state
from roundel._frameworks.lightning.packages import Mixin


class RoundelEnvironment(Mixin):
    """The ranks are read once, since a trainer may be asked for them after `shutdown`."""

    creates_processes_externally = True
    main_address = ""  # the ranks have met already
    main_port = 0

    def __init__(self) -> None:
        self._size, self._rank, self._local_rank = state.size(), state.rank(), state.local_rank()
        self._node_rank = state.cross_rank()

    @staticmethod
    def detect() -> bool:
        return state.is_initialized()

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return self._local_rank

    def node_rank(self) -> int:
        return self._node_rank

    def set_world_size(self, size: int) -> None:
        """The launcher has decided."""

    def set_global_rank(self, rank: int) -> None:
        """The launcher has decided."""
