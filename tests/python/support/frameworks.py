"""Each estimator behind one interface, training the same line: y = w . x + b, by SGD with momentum."""

import numpy as np

import roundel

RATE = 0.02
MOMENTUM = 0.5
START = np.array([0.5, -0.25, 0.125, 1.0], np.float32)  # w, then b


class Torch:
    FIGURES = ("loss", "group_0_y")  # of `evaluate`

    def estimator(self, **shared):
        """Return an estimator with the mean squared error as its loss, and the absolute one as a metric."""
        import torch

        line = self._start(torch.nn.Linear(3, 1))
        return roundel.TorchEstimator(
            model=line,
            optimizer=torch.optim.SGD(line.parameters(), lr=RATE, momentum=MOMENTUM),
            loss=torch.nn.functional.mse_loss,
            metrics=[[torch.nn.functional.l1_loss]],
            input_shapes=[[-1, 3]],
            **shared,
        )

    def weights(self, fitted):
        """Return w and b, laid out as START is."""
        return np.concatenate([each.detach().numpy().ravel() for each in fitted.getModel().parameters()])

    def history(self, fitted):
        """Return each epoch's figures, in the framework's own form."""
        return fitted.getHistory()

    def training_losses(self, fitted):
        return [entry["train"]["loss"] for entry in self.history(fitted)]

    def validation(self, fitted):
        """Return the last epoch's loss and metric."""
        last = self.history(fitted)[-1]["validation"]
        return last["loss"], last["all_metrics"][0]["group_0_y"]

    @staticmethod
    def _start(module):
        import torch

        torch.nn.utils.vector_to_parameters(torch.tensor(START), module.parameters())
        return module


class Lightning(Torch):
    FIGURES = ("val_loss", "val_error")

    def estimator(self, **shared):
        from support.lit import MeasuredLine

        return roundel.LightningEstimator(model=self._start(MeasuredLine()), input_shapes=[[-1, 3]], **shared)

    def history(self, fitted):
        return fitted.getEpochHistory()

    def validation(self, fitted):
        return fitted.getHistory()["val_loss"], fitted.getHistory()["val_error"]


class Keras:
    """On the backend that KERAS_BACKEND names. test_other_backends.py runs the suite on the others."""

    FIGURES = ("loss", "mae")

    def estimator(self, **shared):
        from support.keras_models import keras, line

        model = line()
        model.set_weights([START[:3, None], START[3:]])
        optimizer = keras.optimizers.SGD(RATE, momentum=MOMENTUM)
        return roundel.KerasEstimator(model=model, optimizer=optimizer, loss="mse", metrics=["mae"], **shared)

    def weights(self, fitted):
        return np.concatenate([each.ravel() for each in fitted.getModel().get_weights()])

    def history(self, fitted):
        return fitted.getHistory()

    def training_losses(self, fitted):
        return fitted.getHistory()["loss"]

    def validation(self, fitted):
        return fitted.getHistory()["val_loss"][-1], fitted.getHistory()["val_mae"][-1]


FRAMEWORKS = {"torch": Torch, "lightning": Lightning, "keras": Keras}
