from support.vineyard_cluster import cluster, etcd, own_cluster  # noqa: F401
