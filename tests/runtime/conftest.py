from contextlib import closing

import pytest

from tests.support.cluster import SharedCluster


@pytest.fixture(scope="package")
def cluster():
    """One cluster for all of these tests. Each test starts with `cluster.resize`, so their order does not matter.

    While it is up, `raytrain_app.train` in this process joins it. A `Command` joins it only if it is given
    `cluster.environment`, and otherwise starts a local Ray.
    """
    with closing(SharedCluster()) as shared:
        yield shared
