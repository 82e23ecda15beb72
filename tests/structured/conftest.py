import pytest

import litert_executor as lx


@pytest.fixture(scope="package")
def roomy(converted):
    with lx.load(converted["chatty"].bundle, threads=1) as model:
        yield model
