"""Fitted models in MLflow, with a pyfunc flavour that serves raw rows and needs neither Spark nor Ray."""

import base64
import functools
import importlib.metadata
import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

import mlflow
import pandas as pd
import pyarrow as pa
from mlflow.models import Model as Record

import roundel
from roundel._data import sources
from roundel._fit.prediction.model import Model
from roundel._fit.prediction.predictor import Predictor
from roundel._fit.preprocess import Preprocess
from roundel._fit.tensors import BYTES
from roundel._job.engine import open_frame

__all__ = ["FLAVOR_NAME", "load_model", "log_model", "save_model"]

FLAVOR_NAME = "roundel"
"""The name of the flavour in a saved model's `MLmodel`."""

_FILE = "model.zip"
_NEEDS = {"TorchModel": ["torch"], "LightningModel": ["torch", "lightning"], "KerasModel": ["keras"]}
_MAY_NEED = ("torch", "tensorflow", "jax", "torchmetrics", "transformers", "pytorch_lightning")
_SCHEMAS_KEPT = 64


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    include_optimizer: bool = False,
    pip_requirements: Sequence[str] | None = None,
    extra_pip_requirements: Sequence[str] = (),
    code_paths: Sequence[str | os.PathLike[str]] = (),
    signature: Any = None,
    input_example: Any = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Record | None = None,
) -> None:
    """Write a fitted model, or its Spark ML stage, to a new folder in MLflow's format.

    `pip_requirements` replaces the list of Roundel, pandas and the frameworks that this process has imported.
    The other keywords are MLflow's own.
    """
    plain = model._unwrap() if hasattr(type(model), "_unwrap") else model
    if not isinstance(plain, Model):
        raise ValueError(
            f"model must be one that an estimator's fit has returned, not {type(model).__name__}"
        )
    path = os.path.abspath(path)
    if os.path.exists(path) and os.listdir(path):
        raise FileExistsError(f"{path} exists, and is not empty")
    plain.save(os.path.join(path, _FILE), include_optimizer=include_optimizer)
    for source in map(os.path.abspath, code_paths or ()):
        os.makedirs(code := os.path.join(path, "code"), exist_ok=True)
        (shutil.copytree if os.path.isdir(source) else shutil.copy)(
            source, os.path.join(code, os.path.basename(source))
        )
    record = mlflow_model or Record()
    record.signature, record.metadata = signature or record.signature, metadata or record.metadata
    if input_example is not None:
        mlflow.models.utils._save_example(record, input_example, path)
    wanted = [
        *(_requirements(plain) if pip_requirements is None else pip_requirements),
        *extra_pip_requirements,
    ]
    python = ".".join(map(str, sys.version_info[:3]))
    for name, text in {
        "requirements.txt": "".join(f"{line}\n" for line in wanted),
        "python_env.yaml": f"python: {python}\nbuild_dependencies: [pip]\n"
        "dependencies: [-r requirements.txt]\n",
    }.items():
        with open(os.path.join(path, name), "w", encoding="utf-8") as file:
            file.write(text)
    record.add_flavor(
        FLAVOR_NAME, data=_FILE, model_class=plain._saved_as, roundel_version=roundel.__version__
    )
    mlflow.pyfunc.add_to_model(
        record, loader_module=__name__, python_env="python_env.yaml", code="code" if code_paths else None
    )
    record.save(os.path.join(path, "MLmodel"))


def log_model(model: Any, name: str | None = None, **options: Any) -> Any:
    """Log a fitted model, and return MLflow's `ModelInfo`. `options` are `save_model`'s, or MLflow's own."""
    artifact_path = options.pop("artifact_path", None)
    name = name or artifact_path or "model"
    return Record.log(artifact_path=None, name=name, flavor=sys.modules[__name__], model=model, **options)


def load_model(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Any:
    """Return the plain model at any of MLflow's URIs. This runs pickled code, so load only what you trust."""
    folder = mlflow.artifacts.download_artifacts(os.fspath(model_uri), dst_path=dst_path)
    flavor = Record.load(folder).flavors.get(FLAVOR_NAME)
    if flavor is None or flavor["model_class"] not in _NEEDS:
        raise ValueError(f"{model_uri} was not saved by roundel.mlflow")
    if os.path.isdir(code := os.path.join(folder, "code")) and code not in sys.path:
        sys.path.insert(0, code)
    return getattr(roundel, flavor["model_class"]).load(os.path.join(folder, flavor["data"]))


def _requirements(model: Model) -> list[str]:
    imported = [name for name in _MAY_NEED if name in sys.modules]
    distributions = importlib.metadata.packages_distributions()
    packages = dict.fromkeys(["mlflow", "pandas", "cloudpickle", *_NEEDS[model._saved_as], *imported])
    names = [distributions[package][0] for package in packages if package in distributions]
    versions = {name: importlib.metadata.version(name).partition("+")[0] for name in names}
    return [f"{name}=={version}" for name, version in ({"roundel": roundel.__version__} | versions).items()]


class _Served:
    def __init__(self, model: Model) -> None:
        self._model, metadata = model, model._metadata or {}
        steps = reversed(Preprocess.of(model.preprocess).leading)
        kinds = metadata.get("kinds", {}) | {
            k: v["kind"] for step in steps for k, v in (step.fitted or {}).items()
        }
        self._not_text = {
            name: kind for name, kind in kinds.items() if kind and kind.startswith(("times in", "times with"))
        }
        self._not_text |= {
            name: BYTES for name, (_, dtype) in metadata.get("raw", {}).items() if dtype == BYTES
        }
        self._predictor_for = functools.lru_cache(_SCHEMAS_KEPT)(self._make_predictor)

    def get_raw_model(self) -> Model:
        return self._model

    def predict(self, rows: Any, params: Any = None) -> pd.DataFrame:
        """Return the columns that `transform` would add."""
        if isinstance(rows, dict | pd.Series) and any(map(pd.api.types.is_scalar, dict(rows).values())):
            rows = [dict(rows)]
        rows = pd.DataFrame(rows) if isinstance(rows, list) else rows
        table = self._from_json(sources.to_table(rows))
        predictor = self._predictor_for(table.schema.serialize().to_pybytes())
        columns = (array.to_numpy(zero_copy_only=False, writable=True) for array in predictor(table))
        return pd.DataFrame(
            dict(zip(predictor.fields.names, columns, strict=True)), getattr(rows, "index", None)
        )

    def _from_json(self, table: pa.Table) -> pa.Table:
        """A request spells times in ISO 8601, and bytes in base64."""
        for i, field in enumerate(table.schema):
            if (
                (kind := self._not_text.get(field.name))
                and "string" in str(field.type)
                and not field.type.num_fields
            ):
                texts = table.column(i).to_pylist()
                if kind == BYTES:
                    values = pa.array([text and base64.b64decode(text) for text in texts], pa.binary())
                else:
                    values = pa.array(
                        pd.to_datetime(texts, format="ISO8601", utc=kind != "times without a zone")
                    )
                table = table.set_column(i, field.name, values)
        return table

    def _make_predictor(self, schema: bytes) -> Predictor:
        empty = pa.ipc.read_schema(pa.py_buffer(schema)).empty_table()
        return self._model._predictor(open_frame(empty), adds_columns=False).on_gpu("0")


def _load_pyfunc(path: str) -> _Served:
    """MLflow calls this by its name."""
    return _Served(load_model(path))
