import pytest


@pytest.fixture(autouse=True)
def _start_warm(warm_workers):
    pass
