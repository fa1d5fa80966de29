"""The `torch.distributed` backend, as torch's entry points find it.

This module is loaded by every `import torch`, so it imports the rest only when a group is made.
"""

import contextlib
from collections.abc import Iterable
from typing import Any


def register() -> None:
    from torch.distributed import Backend

    Backend.register_backend("roundel", _create, devices=["cpu", "cuda"])


def register_on_import() -> None:
    """Serve torch before 2.14, which cannot ask for a backend by name. An error here fails the import."""
    with contextlib.suppress(Exception):
        from torch.distributed import Backend

        if not hasattr(Backend, "_ensure_backend_registered"):
            register()
            Backend._plugins = _Plugins(Backend._plugins)


class _Plugins(dict[str, Any]):
    """Once any plugin is listed, those versions make no backend the default of a group such as "cpu:gloo".

    Programs that never name Roundel must not notice it, so it is found by name but left out of that list.
    """

    def keys(self) -> Iterable[str]:  # type: ignore[override]
        return [name for name in self if name != "ROUNDEL"]


def _create(store: Any, rank: int, size: int, timeout: Any) -> Any:
    from roundel._distributed.process_group import RoundelProcessGroup

    return RoundelProcessGroup(store, rank, size, timeout)
