"""Write docs/api.md from the docstrings. `make docs` runs this.

It imports the modules, since they export lazily and build the estimators' accessors as they load.
Signatures and the docstrings of constants come from the source, where a default still has its name.
"""

import ast
import functools
import importlib
import inspect
import itertools
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from roundel._fit.parameters.fields import Parameterized, parameters_of

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "python" / "roundel"
PAGE = ROOT / "docs" / "api.md"

# A name is described in the first module that has it. The others follow these, in alphabetical order.
FIRST = """roundel roundel.torch roundel.numpy roundel.keras roundel.keras.callbacks roundel.lightning
    roundel.tensorflow roundel.jax
    roundel.spark roundel.spark.torch roundel.spark.lightning roundel.spark.keras roundel.spark.common.store
    roundel.spark.common.backend roundel.ray roundel.vineyard""".split()  # noqa: SIM905
# Each is the other's twin for a package that the development environment lacks.
TWINS = {"roundel.pytorch_lightning": "roundel.lightning"}
# Classes that no public module exports, by the call that returns them.
RETURNED = {
    "Shard.loader": "roundel._data.loader:Loader",
    "roundel.torch.DistributedOptimizer": "roundel.torch._optimizer:Distributed",
    "roundel.tensorflow.DistributedGradientTape": "roundel.tensorflow._tape:DistributedTape",
    "RayMLDataset.from_spark": "roundel.ray._ml_dataset.dataset:MLDataset",
    "dataset.to_torch": "roundel.ray._ml_dataset.torch:TorchMLDataset",
    "torch_dataset.get_shard": "roundel.ray._ml_dataset.torch:TorchShard",
    "torch_shard.loader": "roundel.ray._ml_dataset.torch:ListLoader",
}
# Members without an underscore that only Lightning or Roundel itself is meant to use.
INTERNAL = {"batch_sampler", "is_distributed", "rows_by_step", "strategy_name"}

INTRODUCTION = """\
<!-- `make docs` writes this page from the docstrings. Edit those. -->

# API reference

The public Python names are those on this page, and `roundel.__version__`. Later releases keep them and their
arguments working, as they do the [command's flags](launching.md#roundel-run), the documented variables and
the stored formats. Any other name is private, even one that a public module happens to import.

A name that several modules or classes share is described once, and a class also has what it inherits from
its framework. With `roundel-horovod` installed, `horovod.X` is `roundel.X`.
"""


def public_modules() -> list[str]:
    """Return the modules whose paths have no part that starts with an underscore."""
    paths = (path.relative_to(PACKAGE.parent).with_suffix("").parts for path in PACKAGE.rglob("*.py"))
    names = {".".join(parts).removesuffix(".__init__") for parts in paths}
    return FIRST + sorted(name for name in names if "._" not in name and name not in FIRST)


def public_names(module: ModuleType) -> list[str]:
    """Return `__all__`, and the classes that the top module keeps out of it for `import *`."""
    listed = set(getattr(module, "__all__", ()))
    if module.__name__ == "roundel":
        listed |= {name for name in dir(module) if _module_of(getattr(module, name)) == "roundel"}
    return sorted(name for name in listed if not name.startswith("_"))


class Reference:
    """The page's `text`, and the public names that are `undocumented`."""

    def __init__(self) -> None:
        os.environ.setdefault("KERAS_BACKEND", "torch")
        self.undocumented: list[str] = []
        self._homes: dict[tuple[str, int], str] = {}
        self._exports: dict[str, dict[str, Any]] = {}
        self._classes: dict[type[Any], str] = {}
        blocks = [INTRODUCTION.strip(), _fill(", ".join(map(_link, FIRST)))]
        for name in public_modules():
            blocks += self._module(name)
        blocks.append("## Objects that calls return")
        for call, path in RETURNED.items():
            module, name = path.split(":")
            cls = getattr(importlib.import_module(module), name)
            blocks += [f"### From `{call}`", self._doc(call, cls.__doc__), *self._members(call, cls)]
        self.text = "\n\n".join(filter(None, blocks)) + "\n"

    def _module(self, name: str) -> Iterator[str]:
        if name in TWINS:
            tree = ast.parse((PACKAGE.parent / f"{name.replace('.', '/')}.py").read_text())
            yield from (f"## `{name}`", self._doc(name, ast.get_docstring(tree)))
            yield f"Its names are those of {_link(TWINS[name])}."
            return
        module = importlib.import_module(name)
        if not (members := {each: getattr(module, each) for each in public_names(module)}):
            return
        yield from (f"## `{name}`", self._doc(name, module.__doc__))
        if inner := [value.__name__ for value in members.values() if inspect.ismodule(value)]:
            yield f"Importing it also gives {' and '.join(map(_link, inner))}."
        members = {each: value for each, value in members.items() if not inspect.ismodule(value)}
        covered = [other for other, names in self._exports.items() if names.keys() <= members.keys()]
        self._exports[name] = members
        if covered and len(whole := self._exports[other := max(covered, key=self._size)]) > 4:
            members = {each: value for each, value in members.items() if value is not whole.get(each)}
            yield f"The names of {_link(other)}" + (", with these added or replaced." if members else ".")
        members, shared = self._claim(name, members)
        yield from shared
        classes = [each for each, value in members.items() if inspect.isclass(value)]
        yield "\n".join(self._item(name, each, members[each]) for each in members if each not in classes)
        # What classes share is described under their base, or else under torch's.
        for each in sorted(classes, key=lambda each: (len(_own_bases(members[each])), "Torch" not in each)):
            yield from self._class(f"{name}.{each}", members[each])

    def _size(self, module: str) -> int:
        return len(self._exports[module])

    def _claim(self, owner: str, members: dict[str, Any], what: str = "") -> tuple[dict[str, Any], list[str]]:
        """Return the members that `owner` is the first to have, and a line for each home of the others."""
        by_home: dict[str, list[str]] = {}
        for name, value in members.items():
            by_home.setdefault(self._homes.setdefault((name, id(value)), owner), []).append(name)
        own = {name: members[name] for name in by_home.pop(owner, [])}
        return own, [_fill(f"{what or 'As'} in {_link(home)}: {_code(by_home[home])}.") for home in by_home]

    def _class(self, path: str, cls: type[Any]) -> Iterator[str]:
        self._classes[cls] = path
        yield f"### `{path}`"
        if issubclass(cls, Parameterized):
            yield from (self._doc(path, cls.__doc__), *self._keywords(path, cls))
        else:
            constructor = _function_of(cls.__init__)
            yield f"`{cls.__name__}{_signature(constructor)}`" if _is_ours(constructor) else ""
            yield self._doc(path, cls.__doc__)
        yield from self._members(path, cls)

    def _keywords(self, path: str, cls: type[Any]) -> Iterator[str]:
        declared = {name: each for name, each in parameters_of(cls).items() if not name.startswith("_")}
        own, shared = self._claim(path, declared, "Keywords as")
        rows = ["| Keyword | Default | Meaning |", "|---|---|---|"]
        for name, each in own.items():
            meaning = each.doc[0].upper() + re.sub(r"<\w+>\w*", r"`\g<0>`", each.doc[1:])
            meaning += f" (`get{each.accessor}`, `set{each.accessor}`)" if each.accessor else ""
            rows.append(f"| `{name}` | `{each.default!r}` | {meaning} |")
        yield from ("\n".join(rows) if own else "", *shared)

    def _members(self, path: str, cls: type[Any]) -> Iterator[str]:
        parent = next((base for base in cls.__mro__[1:] if base in self._classes), object)
        if parent is not object:
            yield f"It is a {_link(self._classes[parent])}."
        hidden = INTERNAL.union(
            getattr(cls, "__dataclass_fields__", ()),
            *(vars(base) for base in cls.__mro__ if not _is_ours(base)),  # a framework's hooks
        )
        members = {
            name: value
            for base in reversed(_own_bases(cls))
            for name, value in vars(base).items()
            if not (name.startswith("_") or name in hidden or base in parent.__mro__ or _is_made(value))
        }
        own, shared = self._claim(path, members, "Members as")
        if own:
            yield from ("Members:", "\n".join(self._item(path, name, value) for name, value in own.items()))
        yield from shared

    def _item(self, owner: str, name: str, value: Any) -> str:
        function = _function_of(value)
        signature = _signature(function) if function and not isinstance(value, property) else ""
        is_named = function or (inspect.isclass(value) and value.__name__ == name)
        doc = self._doc(
            f"{owner}.{name}", (function or value).__doc__ if is_named else _constants().get(name)
        )
        return f"- `{name}{signature}`\\\n{textwrap.indent(doc, '  ')}"

    def _doc(self, path: str, doc: str | None) -> str:
        """Return a docstring as Markdown: the entries of `Args:` and `Raises:` become lists."""
        if not doc:
            self.undocumented.append(path)
            return ""
        text = re.sub(r"^Args:\n", "", inspect.cleandoc(doc), flags=re.MULTILINE)
        text = re.sub(
            r"^    ([\w*, ]+): ", lambda m: f"- {_code(m[1].split(', '))}: ", text, flags=re.MULTILINE
        )
        return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def _module_of(value: Any) -> str:
    return getattr(value, "__module__", "")


def _is_ours(value: Any) -> bool:
    return _module_of(value).partition(".")[0] == "roundel"


def _own_bases(cls: type[Any]) -> list[type[Any]]:
    return [base for base in cls.__mro__ if _is_ours(base)]


def _function_of(value: Any) -> Any:
    """Return the plain function behind a method, a property or a decorated function, or None."""
    inner = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    return plain if inspect.isfunction(plain := inspect.unwrap(inner)) else None


def _is_made(value: Any) -> bool:
    """Whether this was made from an estimator's keyword: an accessor, or a Spark ML `Param`."""
    if function := _function_of(value):
        return _module_of(function) == "roundel._fit.parameters.fields"
    return _module_of(type(value)).startswith("pyspark.")


@functools.cache
def _constants() -> dict[str, str]:
    """Return each string that follows an assignment in the package, by the name assigned."""
    docs = {}
    for path in sorted(PACKAGE.rglob("*.py")):
        tree = ast.parse(path.read_text())
        for body in (tree.body, *(node.body for node in tree.body if isinstance(node, ast.ClassDef))):
            for pair in itertools.pairwise(body):
                match pair:
                    case (
                        ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)),
                        ast.Expr(value=ast.Constant(value=str(doc))),
                    ):
                        docs[name] = doc
    return docs


def _signature(function: Any) -> str:
    """Return the arguments as the source has them, without `self` and the types."""
    if function.__code__.co_filename == "<string>":  # a dataclass's constructor
        listed = inspect.signature(function).parameters.values()
        source = f"def f{inspect.Signature([each.replace(annotation=each.empty) for each in listed])}: ..."
    else:
        source = textwrap.dedent(inspect.getsource(function))
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(definition.args))
    # A constant in capitals is private, so its value stands in for it.
    return "(" + re.sub(r"(?<==)[A-Z_]+\b", lambda name: repr(function.__globals__[name[0]]), arguments) + ")"


def _link(path: str) -> str:
    return f"[`{path}`](#{path.replace('.', '').lower()})"


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _fill(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def main() -> None:
    reference = Reference()
    PAGE.write_text(reference.text)
    if reference.undocumented:
        sys.exit("These public names have no docstring:\n  " + "\n  ".join(reference.undocumented))


if __name__ == "__main__":
    main()
