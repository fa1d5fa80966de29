"""Lightning comes as two packages whose classes do not mix, so ours are mixins that join either on demand."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

NAMES = ("lightning.pytorch", "pytorch_lightning")

Mixin: Any = object  # stands for the Lightning class that `derive` supplies


def uncompiled(obj: Any) -> Any:
    """Return the module that `torch.compile` was given, or else `obj`."""
    return obj._orig_mod if type(obj).__name__ == "OptimizedModule" else obj


def package_of(obj: object) -> str | None:
    """Return the package that `obj` has a base class in, if any."""
    modules = [base.__module__ for base in type(uncompiled(obj)).__mro__]
    return next((name for module in modules for name in NAMES if module.startswith(f"{name}.")), None)


def choose_package(named: Iterable[tuple[str, object]]) -> str:
    """Return the package of these parameters' values. If none has one, prefer what the program uses."""
    users: dict[str, str] = {}
    for parameter, value in named:
        if package := package_of(value):
            users.setdefault(package, parameter)
    if len(users) > 1:
        sources = " but ".join(f"{parameter} is from {package}" for package, parameter in users.items())
        raise ValueError(f"{sources}; Lightning cannot mix the two packages")
    installed = (name for name in NAMES if importlib.util.find_spec(name.partition(".")[0]))
    for name in (*users, *(name for name in NAMES if name in sys.modules), *installed):
        return name
    raise ImportError("LightningEstimator needs Lightning: pip install 'roundel[lightning]'")


def find(package: str, path: str) -> Any:
    """Return an object of the package, such as "callbacks.ModelCheckpoint"."""
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


@functools.cache
def derive(package: str, mixin: type, base: str) -> Any:
    """Return the class that is `mixin` on top of the package's `base`."""
    members = {"__module__": mixin.__module__, "__doc__": mixin.__doc__, "_package": package}
    return type(mixin.__name__, (mixin, find(package, base)), members)


@contextlib.contextmanager
def around(obj: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Within this context, the method calls `replacement` with the original and then its own arguments."""
    before = vars(obj).get(name)
    vars(obj)[name] = functools.partial(replacement, getattr(obj, name))
    try:
        yield
    finally:
        del vars(obj)[name]
        if before is not None:
            vars(obj)[name] = before


@contextlib.contextmanager
def put_back(package: str, is_quiet: bool) -> Iterator[None]:
    """Spark reuses its workers, so what a trainer sets for the whole process is put back."""
    rank_zero_only = find(package, "utilities.rank_zero_only")
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, rank_zero_only, "rank", rank_zero_only.rank)
        for name in (package, f"{package}.utilities.rank_zero") if is_quiet else ():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield
