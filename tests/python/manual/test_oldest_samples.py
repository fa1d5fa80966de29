"""The samples whose engines only the oldest environment has."""

import pytest

from manual.pages import ON_RAYDP, ON_VINEYARD, run_page
from support import raydp
from support.vineyard_cluster import etcd, own_cluster  # noqa: F401

pytestmark = pytest.mark.oldest


def test_on_raydp(tmp_path):
    run_page(ON_RAYDP, tmp_path, warm=False, **raydp.ENVIRONMENT)


def test_on_vineyard(own_cluster, tmp_path):  # noqa: F811
    run_page(ON_VINEYARD, tmp_path, VINEYARD_IPC_SOCKET=own_cluster(1).sockets[0])
