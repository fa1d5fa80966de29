"""The bridge to the backend that Keras uses. The other backends are never imported."""

import keras

from roundel.keras._bridge import Bridge

if not hasattr(keras, "ops"):
    raise ImportError(f"Roundel needs Keras 3, not Keras {keras.__version__}")

NAME: str = keras.backend.backend()

bridge: Bridge
if NAME == "torch":
    from roundel.keras._torch import TorchBridge

    bridge = TorchBridge()
elif NAME == "tensorflow":
    from roundel.keras._tensorflow import TensorFlowBridge

    bridge = TensorFlowBridge()
elif NAME == "jax":
    if int(keras.__version__.split(".")[1]) < 12:
        raise ImportError(f"on JAX, Roundel needs Keras 3.12 or newer, not {keras.__version__}")
    from roundel.keras._jax import JaxBridge

    bridge = JaxBridge()
else:
    raise ImportError(
        f"Roundel works with Keras's torch, tensorflow and jax backends, not with {NAME}: "
        "set KERAS_BACKEND before importing Keras"
    )
