"""`RayMLDataset` from a Spark that RayDP did not start, onto two Ray nodes."""

import gc

import pytest
from pyspark import TaskContext
from pyspark.ml.functions import array_to_vector

from support.watching import wait_until

pytestmark = pytest.mark.exhaustive


def test_blocks_go_straight_to_their_nodes_once_and_are_freed(own_spark, ray_cluster, ray_clusters):
    import ray

    from roundel.ray import RayMLDataset

    def fail_once_at_the_end(batches):
        yield from batches
        if TaskContext.get().attemptNumber() == 0:
            raise OSError("after its blocks were sent")

    def actors():
        return [actor for actor in ray._private.state.actors().values() if actor["State"] != "DEAD"]

    # The driver could not collect these rows, and Spark tries a task twice.
    settings = {"spark.driver.maxResultSize": "1m", "spark.sql.execution.arrow.maxRecordsPerBatch": "100"}
    spark = own_spark("local[2,2]", settings)
    wide = spark.range(0, 6000, 1, 2).mapInArrow(fail_once_at_the_end, "id long")
    df = wide.selectExpr("id", "transform(sequence(1, 1000), i -> double(id + i)) AS v")
    before, node = len(actors()), ray_clusters.add_node(1)
    try:
        nodes = [ray_cluster.head_node.node_id, node.node_id]
        dataset = RayMLDataset.from_spark(
            df.select("id", array_to_vector("v").alias("v")), 2, node_hints=nodes
        )

        references = [span.block.reference for span in dataset._spans]
        places = [ray.experimental.get_object_locations([each])[each] for each in references]  # see homes_of
        assert [each["node_ids"] for each in places] == [[nodes[0]]] * 2 + [[nodes[1]]] * 2
        shards = [list(dataset.to_torch(["id", "v"]).get_shard(index).loader(3000)) for index in range(2)]
        assert sorted(int(row) for ((ids, _),) in shards for row in ids) == list(range(6000))
        assert all((vectors[:, -1:] == ids + 1000).all() for ((ids, vectors),) in shards)

        del dataset, references, places
        gc.collect()
        wait_until(lambda: len(actors()) == before)
    finally:
        ray_clusters.stop()
