"""Training on dataframes that lie in Vineyard's shared memory."""

from roundel._data.sources import register as _register
from roundel._engines.vineyard.frame import Frame
from roundel._engines.vineyard.reader import VineyardPart as _Part
from roundel._engines.vineyard.write import write

__all__ = ["Frame", "write"]

_register(Frame, _Part)
write.__module__ = __name__  # as Frame's, so that a worker that is sent either one runs the line above
