"""The epoch that a `ModelCheckpoint` chooses."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from roundel._frameworks.lightning.checkpoint import plain_weights


class Best:
    """The weights at the `best_model_path` of a callback with a `monitor`, over all the fits of a run."""

    def __init__(self, callback: Any, resumed: Mapping[str, Any]) -> None:
        self._callback = callback
        self._judge = [callback.monitor, callback.mode]
        self._record: dict[str, Any] | None = None
        if (earlier := resumed.get("best")) and earlier["judge"] == self._judge:
            self._record = {"state_dict": resumed["state_dict"], **earlier}

    @property
    def weights(self) -> Any:
        return self._record and self._record["state_dict"]

    def note_saved(self, checkpoint: Mapping[str, Any], path: Any) -> None:
        callback = self._callback
        if str(path) != callback.best_model_path:
            return
        score = float(callback.best_model_score)
        if self._record:
            gain = score - self._record["score"]
            if not (gain < 0 if callback.mode == "min" else gain > 0):
                return
        weights = copy.copy(checkpoint["state_dict"])
        for name, value in weights.items():
            weights[name] = value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        step = checkpoint["global_step"]
        self._record = {"judge": self._judge, "score": score, "global_step": step, "state_dict": weights}

    def record(self, own: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the entry of a checkpoint whose weights are `own`. It does not repeat those."""
        if self._record is None:
            return None
        figures = {key: value for key, value in self._record.items() if key != "state_dict"}
        is_own = self.weights.keys() == own.keys() and all(map(_is_same, self.weights.values(), own.values()))
        return figures if is_own else figures | {"state_dict": plain_weights(self.weights)}


def _is_same(kept: Any, now: Any) -> bool:
    return torch.is_tensor(kept) and kept.layout is torch.strided and torch.equal(kept, now.cpu())
