"""`evaluate` for a `LightningModule`: its own `validation_step`, and what that logs."""

import dataclasses
from typing import Any

from roundel._fit.epochs import Passes
from roundel._fit.plan import Plan
from roundel._frameworks.lightning.loop import Epochs
from roundel._frameworks.lightning.packages import derive, find, package_of, put_back
from roundel._frameworks.lightning.strategy import BASE, RoundelStrategy
from roundel._frameworks.torch import per_rank, pickling, stateful_metrics


@dataclasses.dataclass
class LightningJudge:
    shipment: pickling.Shipment
    precision: Any  # the fit's

    def __call__(self, plan: Plan, passes: Passes) -> dict[str, Any]:
        model, device = self.shipment.open()["model"], per_rank.choose_device(plan.use_gpu)
        package = package_of(model)
        assert package is not None
        with per_rank.using(device), stateful_metrics.over_all_ranks(), put_back(package, is_quiet=True):
            trainer = find(package, "Trainer")(
                strategy=derive(package, RoundelStrategy, BASE)(),
                accelerator=device.type,
                devices=1 if device.type == "cpu" else [device.index],
                precision=self.precision,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            return dict(trainer.validate(model, Epochs(passes, None, lambda: False), verbose=False)[0])
