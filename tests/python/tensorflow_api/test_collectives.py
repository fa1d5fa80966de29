"""The collectives of `horovod.tensorflow`, eagerly and in a graph."""

import functools
import inspect

import horovod.tensorflow as hvd
import numpy as np
import pytest

from support.tf_ranks import graph, in_both, on_ranks, same, tf

NUMBERS = ["uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


@in_both
@on_ranks(1, 3)
def test_allreduce(rank, size, mode):
    mine, everyone = tf.constant([rank + 1.0, 2.0]), np.array([[r + 1.0, 2.0] for r in range(size)])
    for op, plain in [
        (None, np.mean),
        (hvd.Sum, np.sum),
        (hvd.Min, np.min),
        (hvd.Max, np.max),
        (hvd.Product, np.prod),
    ]:
        same(mode(lambda x, op=op: hvd.allreduce(x, op=op))(mine), plain(everyone, 0), tf.float32)
    variable = tf.Variable(mine)
    same(mode(lambda: hvd.allreduce(variable, None, "/cpu:0", "/cpu:0"))(), everyone.mean(0))
    same(variable, everyone[rank])
    same(mode(lambda x: hvd.allreduce(y := 2 * x) - y)(mine), 2 * (everyone.mean(0) - everyone[rank]))
    same(mine, everyone[rank])
    same(mode(lambda: hvd.allreduce(3.0, prescale_factor=2.0, postscale_factor=0.25))(), 1.5)
    halved = mode(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16))(tf.constant(1 + 2.0**-12))
    assert (halved.dtype, halved) == (tf.float32, 1)
    with pytest.warns(DeprecationWarning, match="average"):
        same(mode(lambda x: hvd.allreduce(x, average=False))(mine), everyone.sum(0))
    with pytest.raises(ValueError, match="average"):
        mode(lambda x: hvd.allreduce(x, average=True, op=hvd.Sum))(mine)


@in_both
@on_ranks(2)
def test_each_dtype_is_kept(rank, size, mode):
    def moved(x):
        return hvd.allgather(x), hvd.broadcast(x, 1), hvd.alltoall(x)

    for dtype in [*NUMBERS, "uint16", "int16", "bool"]:
        x = tf.cast([rank, 1], dtype)
        for found, expected in zip(mode(moved)(x), ([0, 1, 1, 1], [1, 1], [rank, 1]), strict=True):
            same(found, expected, dtype)
        if dtype in NUMBERS:
            same(mode(lambda x: hvd.allreduce(x, op=hvd.Sum))(x), [1, 2], dtype)
    with pytest.raises(ValueError, match="string"):
        mode(hvd.allgather)(tf.constant(["text"]))


def slices(rank, dtype="float32", rows=5):
    values = tf.fill([rank + 1, 2], tf.cast(4 * (rank + 1), dtype))
    return tf.IndexedSlices(values, tf.range(rank + 1), tf.constant([rows, 2]))


@in_both
@on_ranks(2)
def test_slices_stay_unmerged(rank, size, mode):
    for op, first in ((hvd.Average, 2), (hvd.Sum, 4)):
        found = mode(lambda op=op: hvd.allreduce(slices(rank), op=op))()
        same(found.indices, [0, 0, 1])
        same(found.values, [[first] * 2, [2 * first] * 2, [2 * first] * 2])
        same(found.dense_shape, [5, 2])
    for refused in ({"op": hvd.Max}, {"op": hvd.Adasum}, {"prescale_factor": 2.0}, {"postscale_factor": 2.0}):
        with pytest.raises(NotImplementedError, match="IndexedSlices"):
            mode(lambda refused=refused: hvd.allreduce(slices(rank), **refused))()


@in_both
@on_ranks(2)
def test_a_group_keeps_each_members_own_dtype_and_shape(rank, size, mode):
    def group():
        dense = [tf.constant(2.0 * rank), tf.constant([4 * rank], tf.int64)]
        return hvd.grouped_allreduce([dense[0], slices(rank, rows=7), dense[1], slices(rank, "int32", 9)])

    real, sparse, whole, whole_sparse = found = mode(group)()
    assert isinstance(found, list)
    same(real, 1, tf.float32)
    same(whole, [2], tf.int64)
    same(sparse.dense_shape, [7, 2])
    same(whole_sparse.dense_shape, [9, 2])
    same(whole_sparse.values[:, 0], [2, 4, 4], tf.int32)
    assert mode(lambda: hvd.grouped_allreduce([]))() == []


@in_both
@on_ranks(3)
def test_collectives_whose_rows_differ(rank, size, mode):
    rows = tf.fill([rank, 2], rank)
    same(mode(hvd.allgather)(rows), [[1, 1], [2, 2], [2, 2]])
    first, second = mode(hvd.grouped_allgather)([rows[:, 0], tf.constant([0.5 * rank])])
    same(first, [1, 2, 2])
    same(second, [0, 0.5, 1])

    x = tf.range(6) + 10 * rank
    same(mode(hvd.alltoall)(x), [10 * sender + 2 * rank + i for sender in range(3) for i in range(2)])
    for splits in ([0, 1, 2], tf.constant([0, 1, 2])):
        received, counts = mode(hvd.alltoall)(x, splits)
        same(received, [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank])
        same(counts, [rank] * 3, tf.int32)

    y, share = tf.range(4.0) * rank, np.array([[0, 1], [2], [3]][rank])
    same(mode(hvd.reducescatter)(y), share)
    options = {
        "op": hvd.Sum,
        "prescale_factor": 2.0,
        "postscale_factor": 4.0,
        "compression": hvd.Compression.fp16,
    }
    same(mode(lambda: hvd.reducescatter(y, **options))(), 24 * share, tf.float32)
    for found, factor in zip(
        mode(lambda: hvd.grouped_reducescatter([y, -y], **options))(), (24, -24), strict=True
    ):
        same(found, factor * share)
    for collective in (hvd.reducescatter, hvd.allgather, hvd.alltoall):
        with pytest.raises(tf.errors.InvalidArgumentError, match="dimension"):
            mode(collective)(tf.constant(1.0))


@on_ranks(1)
def test_a_graph_knows_all_of_a_results_shape_but_its_rows(rank, size):
    def shape_of(collective):
        return graph(collective).get_concrete_function(tf.TensorSpec([4, 3])).outputs[0].shape.as_list()

    assert list(map(shape_of, (hvd.allgather, hvd.alltoall, hvd.reducescatter))) == [[None, 3]] * 3
    assert list(map(shape_of, (hvd.allreduce, lambda x: hvd.broadcast(x, 0)))) == [[4, 3]] * 2


@in_both
@on_ranks(2)
def test_broadcasts(rank, size, mode):
    same(mode(lambda x: hvd.broadcast(x, 1))(tf.constant(rank + 0.5)), 1.5)

    def variables():
        return [tf.Variable([rank + 0.5]), tf.Variable(rank), tf.keras.Variable(np.float64([rank]))]

    overwritten = variables()
    returned = mode(lambda: hvd.broadcast_(overwritten, 1))()
    for found in (overwritten, returned):
        assert [each.numpy().tolist() for each in found] == [[1.5], 1, [1]]
    for inplace in (False, True):
        own = variables()
        mode(functools.partial(hvd.broadcast_variables, iter(own), 0, inplace=inplace))()
        assert [each.numpy().tolist() for each in own] == [[0.5], 0, [0]]


@on_ranks(2)
def test_objects_travel_only_eagerly(rank, size):
    assert hvd.broadcast_object({"from": rank}, 1) == {"from": 1}
    assert hvd.allgather_object(str(rank), name="texts") == ["0", "1"]
    for collective in (hvd.broadcast_object, hvd.allgather_object):
        with pytest.raises(RuntimeError, match="only eagerly"):
            graph(collective)(1)


@in_both
@on_ranks(2)
def test_a_rank_that_has_joined_gives_zeros(rank, size, mode):
    reduce, join = mode(hvd.allreduce), mode(hvd.join)
    for step in range(1 + 2 * rank):
        same(reduce(tf.constant(4.0)), 2 if step else 4)
    same(join(), 1, tf.int32)
    same(mode(lambda: [hvd.allreduce(4.0), hvd.join()])()[0], 4)


@in_both
@on_ranks(3, init=False)
def test_process_sets_and_the_place_of_a_rank(rank, size, mode):
    pair = hvd.ProcessSet([0, 2])
    included = mode(lambda: (hvd.process_set_included_op(), hvd.process_set_included_op(1, "member")))
    assert list(included()) == [1, -1]
    hvd.init(process_sets=[pair])
    assert hvd.is_homogeneous()
    assert list(included()) == [1, int(rank != 1)]
    asked = mode(
        lambda: [hvd.rank_op(), hvd.local_rank_op(), hvd.local_size_op(), hvd.size_op(), hvd.size_op(1)]
    )
    for found, expected in zip(asked(), (rank, rank, 3, 3, 2), strict=True):
        same(found, expected, tf.int32)

    def in_pair(x):
        calls = (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter)
        return [*(call(x, process_set=pair) for call in calls), hvd.broadcast(x, 2, process_set=pair)]

    x = tf.fill([2], float(rank))
    if rank == 1:
        with pytest.raises(tf.errors.InvalidArgumentError, match="not a member"):
            mode(in_pair)(x)
    else:
        assert [each.numpy().tolist() for each in mode(in_pair)(x)] == [
            [1, 1],
            [0, 0, 2, 2],
            [0, 2],
            [1],
            [2, 2],
        ]
    same(mode(hvd.allreduce)(x), [1, 1])


SIGNATURES = {
    "allreduce": "tensor average DEV compression op SCALE name process_set ignore_name_scope",
    "grouped_allreduce": "tensors average DEV compression op SCALE process_set ignore_name_scope name",
    "allgather": "tensor name ignore_name_scope process_set",
    "grouped_allgather": "tensors name ignore_name_scope process_set",
    "alltoall": "tensor splits name ignore_name_scope process_set",
    "reducescatter": "tensor device_dense compression op name process_set ignore_name_scope SCALE",
    "grouped_reducescatter": "tensors device_dense compression op process_set SCALE",
    "broadcast": "tensor root_rank name ignore_name_scope process_set",
    "broadcast_": "variables root_rank name process_set",
    "broadcast_variables": "variables root_rank process_set inplace",
    "broadcast_object": "obj root_rank session name process_set",
    "allgather_object": "obj session name process_set",
    "size_op": "process_set_id name",
    "process_set_included_op": "process_set_id name",
    "DistributedGradientTape": "gradtape DEV compression sparse_as_dense op gradient_predivide_factor GROUPS "
    "scale_local_gradients",
    "PartialDistributedGradientTape": "gradtape DEV compression sparse_as_dense op gradient_predivide_factor "
    "GROUPS local_layers scale_local_gradients",
    "DistributedOptimizer": "optimizer name use_locking DEV compression sparse_as_dense "
    "backward_passes_per_step op gradient_predivide_factor average_aggregated_gradients GROUPS "
    "scale_local_gradients",
}


def test_arguments_come_in_horovods_order():
    runs = {
        "DEV": "device_dense device_sparse",
        "SCALE": "prescale_factor postscale_factor",
        "GROUPS": "num_groups groups process_set",
    }
    for name, short in SIGNATURES.items():
        expected = " ".join(runs.get(word, word) for word in short.split())
        assert " ".join(inspect.signature(getattr(hvd, name)).parameters) == expected
    assert not {"barrier", "poll", "synchronize", "allreduce_async"} & set(dir(hvd))
    assert (hvd.cuda_built(), hvd.nccl_built()) == (tf.test.is_built_with_cuda(), 0)
