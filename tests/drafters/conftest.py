import os

import pytest


@pytest.fixture(scope="session")
def imported(tmp_path_factory, _private_cache):
    from tests.drafters.imported import Drafters

    own = tmp_path_factory.getbasetemp()
    return Drafters((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "imported")
