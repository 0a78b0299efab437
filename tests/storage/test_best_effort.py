import logging

import pytest

from relight.errors import StorageError
from relight.storage.best_effort import best_effort


def test_a_storage_error_is_logged_with_what_failed_and_why(caplog):
    with best_effort("remove a file", level=logging.WARNING):
        raise StorageError("the disk is gone")
    assert caplog.messages == ["Could not remove a file: the disk is gone"]


def test_any_other_error_is_raised():
    with pytest.raises(ZeroDivisionError), best_effort("divide"):
        raise ZeroDivisionError
