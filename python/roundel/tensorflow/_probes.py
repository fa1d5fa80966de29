"""Horovod's questions about GPUs."""

import tensorflow as tf


def cuda_built() -> bool:
    """Return whether TensorFlow was built for CUDA."""
    return bool(tf.test.is_built_with_cuda())


def rocm_built() -> bool:
    """Return whether TensorFlow was built for ROCm."""
    return bool(tf.test.is_built_with_rocm())


def nccl_built() -> int:
    """Return 0: TensorFlow's tensors pass through the host."""
    return 0
