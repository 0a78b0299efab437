import pytest

from relight.runtime.datasets import not_exact_once, warn_once
from relight.training.session import Session, install


@pytest.fixture(autouse=True)
def rank_0_warns_anew():
    warn_once.cache_clear()
    not_exact_once.cache_clear()
    install(Session())
    yield
    install(None)
