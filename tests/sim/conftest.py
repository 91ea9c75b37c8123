import pytest

from tests.support import envs


@pytest.fixture(scope="package")
def demonstrations(tmp_path_factory):
    root = tmp_path_factory.mktemp("slider") / "slider"
    envs.write_demonstrations(root)
    return root
