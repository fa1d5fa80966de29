"""Batch normalization over the rows of all ranks."""

from typing import Any

import keras
import tensorflow as tf

from roundel._comm import member, session
from roundel._comm.ops import Sum
from roundel.tensorflow._collectives import allreduce, grouped_allreduce


@keras.saving.register_keras_serializable("roundel")
class SyncBatchNormalization(keras.layers.BatchNormalization):
    """Keras's layer, with training moments over all ranks' rows, and gradients through them.

    A rank may have any number of rows, or none. `fused` must be false.
    """

    __module__ = "roundel.tensorflow"

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused or fused is None:
            raise ValueError("SyncBatchNormalization cannot be fused: give fused=False")
        if keras.backend.backend() != "tensorflow":
            raise ValueError("SyncBatchNormalization needs Keras's tensorflow backend")
        super().__init__(**kwargs)
        self.supports_jit = False

    def _moments(self, inputs: Any, mask: Any) -> tuple[Any, Any]:
        if not session.is_initialized() or (session.size() == 1 and member.current() is None):
            return super()._moments(inputs, mask)  # type: ignore[no-any-return]
        axes = self._reduction_axes
        weights = tf.ones_like(inputs)
        if mask is not None:
            weights *= tf.expand_dims(tf.cast(mask, inputs.dtype), self.axis)
        sums = [tf.reduce_sum(each, axes, keepdims=True) for each in (weights, weights * inputs)]
        count, total = grouped_allreduce(sums, op=Sum, name="moments")
        mean = tf.math.divide_no_nan(total, count)
        # A second pass, since the mean of the squares would lose the variance's digits.
        squares = allreduce(tf.reduce_sum(weights * tf.square(inputs - mean), axes), op=Sum, name="spread")
        return tf.squeeze(mean, axes), tf.math.divide_no_nan(squares, tf.squeeze(count, axes))
