import pytest

from support.ray_jobs import wait_until_nothing_is_left


@pytest.fixture
def ray_cluster(ray_cluster):
    """No test may leave an actor or a placement group behind."""
    yield ray_cluster
    wait_until_nothing_is_left()
