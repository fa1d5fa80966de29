"""Parameters, declared once as dataclass fields. Accessors and Spark ML's Params are made from them."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T", bound="Parameterized")


@dataclasses.dataclass(frozen=True)
class Parameter:
    """What is known about one parameter."""

    doc: str
    default: Any = None
    accessor: str | None = None  # what follows "get" and "set", where Horovod's spelling is irregular
    saved: bool = True
    refusal: Callable[[str], Exception] | None = None  # raised for any value but the default

    def accept(self, name: str, value: Any) -> Any:
        """Return the value to store: None stands for the default."""
        if value is None:
            return list(self.default) if isinstance(self.default, list) else self.default
        if self.refusal and not (type(value) is type(self.default) and value == self.default):
            raise self.refusal(name)
        return value


def parameter(doc: str, default: Any = None, **details: Any) -> Any:
    """Declare a parameter."""
    metadata = {"parameter": Parameter(doc, default, **details)}
    return dataclasses.field(default=None if isinstance(default, list) else default, metadata=metadata)


def without_effect(default: Any = None, accessor: str | None = None) -> Any:
    """Declare a parameter that only tuned Petastorm."""
    return parameter("has no effect: it tuned Horovod's Petastorm reader", default, accessor=accessor)


def replaced(instead: str) -> Any:
    """Declare a parameter of Horovod's that has no meaning here."""
    return parameter(
        f"not supported: {instead}", refusal=lambda name: ValueError(f"{name} is not supported: {instead}")
    )


def parameters_of(cls: type[Any]) -> dict[str, Parameter]:
    """Return the parameters that a dataclass declares, by name."""
    return {field.name: field.metadata["parameter"] for field in dataclasses.fields(cls)}


def add_accessors(
    cls: type[Any],
    parameters: dict[str, Parameter],
    read: Callable[[Any, str], Any] = getattr,
    write: Callable[[Any, str, Any], object] = setattr,
) -> None:
    """Give `cls` Horovod's `getX` and `setX` for each parameter, but for those it defines itself."""

    def add(name: str, declared: Parameter) -> None:
        def get(self: Any) -> Any:
            return read(self, name)

        def set_(self: Any, value: Any) -> Any:
            write(self, name, value)
            return self

        get.__doc__ = f"Return `{name}`: {declared.doc}."
        set_.__doc__ = f"Set `{name}` and return this object."
        for verb, method in (("get", get), ("set", set_)):
            method.__name__ = verb + (declared.accessor or name.title().replace("_", ""))
            method.__qualname__ = f"{cls.__name__}.{method.__name__}"
            if not hasattr(cls, method.__name__):
                setattr(cls, method.__name__, method)

    for name, declared in parameters.items():
        if not name.startswith("_"):
            add(name, declared)


def with_accessors(cls: type[T]) -> type[T]:
    """Decorate a dataclass with the accessors of its parameters."""
    add_accessors(cls, parameters_of(cls))
    return cls


class Parameterized:
    """The base of dataclasses whose fields are all parameters."""

    def __setattr__(self, name: str, value: Any) -> None:
        declared = parameters_of(type(self)).get(name)
        super().__setattr__(name, value if declared is None else declared.accept(name, value))

    if TYPE_CHECKING:

        def __getattr__(self, accessor: str) -> Callable[..., Any]: ...
