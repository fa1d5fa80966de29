import pytest

from support import forked_workers


@pytest.fixture(autouse=True, scope="module")
def quick_workers():
    with pytest.MonkeyPatch.context() as patch:
        forked_workers.use(patch)
        yield
