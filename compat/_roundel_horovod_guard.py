"""Refuses `import horovod` while Horovod itself is installed beside roundel-horovod.

The two distributions write the same files, so the later install may have replaced ours. A .pth file
therefore imports this module when Python starts, and it imports nothing that is not loaded by then.
"""

import os
import sys


def refuse_beside_horovod() -> None:
    for folder in sys.path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for name in names:
            if name.lower().startswith("horovod-") and name.endswith((".dist-info", ".egg-info", ".egg")):
                raise ImportError(
                    f"Horovod ({os.path.join(folder, name)}) and roundel-horovod are both installed, and "
                    "both provide the package `horovod`. Run `pip uninstall horovod roundel-horovod`, then "
                    "install the one you want. To keep Horovod and also use Roundel, import `roundel`.",
                    name="horovod",
                )


class _Guard:
    """A finder, and the loader that raises. Merely asking whether Horovod exists stays harmless."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "horovod":
            return None
        try:
            refuse_beside_horovod()
        except ImportError:
            from importlib.machinery import ModuleSpec

            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: object) -> None:
        refuse_beside_horovod()

    def exec_module(self, module: object) -> None:
        refuse_beside_horovod()


sys.meta_path.insert(0, _Guard())  # type: ignore[arg-type]
