"""Keeping `torch.compile` out of functions that talk to other ranks. The graph breaks at a call to one.

`torch.compiler.disable` would import the compiler, which takes seconds, and its wrapper costs as much as a
small allreduce. So these leave the marks that the compiler looks for, and return the function itself.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

_FRAMES: Any = torch._C._dynamo.eval_frame
_REASON = "Roundel's calls between ranks run outside the graph, so compile without fullgraph=True"


def uncompiled(function: F) -> F:
    """The function runs as written, and so does all that it calls."""
    return _mark(function, _FRAMES._FrameAction.SKIP)


def uncompiled_methods(kind: C) -> C:
    """For a class that torch's C++ calls, at any time. A compiled function may be running then."""
    for member in vars(kind).values():
        if inspect.isfunction(member):
            uncompiled(member)
    return kind


def untraced(function: F) -> F:
    """The function runs as written, but what it calls may be compiled."""
    return _mark(function, _FRAMES._FrameAction.DEFAULT)


def _mark(function: F, for_callees: Any) -> F:
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
    strategy = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, for_callees)
    _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    return function
