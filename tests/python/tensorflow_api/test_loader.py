from support.adopted import check_batches
from support.tf_ranks import tf


def test_batches_are_tensors_over_the_loaders_memory(monkeypatch):
    check_batches("tensorflow", tf.Tensor, monkeypatch)
