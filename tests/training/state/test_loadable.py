"""What is saved can be loaded, and what cannot be loaded is refused at the first save."""

import io
import subprocess
import sys
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch

from relight.training.state import formats

SUFFIXES = pytest.mark.parametrize("suffix", [".pt", ".pkl"])


def written(name, state):
    formats.unchecked_writer(name, state)(stream := io.BytesIO())
    return stream.getbuffer()


@SUFFIXES
@pytest.mark.parametrize(
    "value",
    [
        deque([1.0, deque([np.float32(2)])], maxlen=3),
        [
            defaultdict(kind, a=kind())
            for kind in (int, float, str, list, dict, set, Counter, deque)
        ],
        defaultdict(None, {frozenset([1]): range(1, 9, 2)}),
        [b"", np.zeros(0), -(2**formats.MAX_INT_BITS) + 1],
    ],
    ids=["deque", "factories", "frozenset and range", "empty and long"],
)
def test_everyday_containers_come_back_as_they_were(value, suffix):
    assert not list(formats.unloadable(value))
    assert repr(formats.loads(suffix, written(suffix, value))) == repr(value)


def with_attribute(value):
    tensor = torch.ones(1)
    tensor.note = value
    return tensor


@pytest.mark.parametrize(
    "value",
    [defaultdict(print), deque([len]), with_attribute(len), 2**formats.MAX_INT_BITS],
    ids=["factory", "item", "attribute", "integer"],
)
def test_what_is_called_unloadable_does_not_load(value):
    assert list(formats.unloadable(value))
    with pytest.raises(Exception, match="Unsupported"):
        formats.loads(".pt", written(".pt", value))


def test_a_list_that_holds_itself_is_unloadable():
    (ring := []).append(ring)
    assert [key for key, _ in formats.unloadable(ring)] == [(0,)]


def test_a_load_leaves_allowed_what_the_program_had_allowed():
    with torch.serialization.safe_globals([deque]):
        formats.loads(".pt", written(".pt", deque()))
        assert deque in torch.serialization.get_safe_globals()


@SUFFIXES
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int4"])
def test_arrays_and_scalars_of_ml_dtypes_come_back(name, suffix):
    kind = getattr(pytest.importorskip("ml_dtypes"), name)
    value = [np.arange(4).astype(kind), kind(3)]
    assert not list(formats.unloadable(value))
    array, scalar = formats.loads(suffix, written(suffix, value))
    assert (array.dtype, array.tobytes(), type(scalar)) == (kind, value[0].tobytes(), kind)


def test_bfloat16_loads_in_a_process_that_has_imported_neither_torch_nor_ml_dtypes(tmp_path):
    array = np.ones(2, pytest.importorskip("ml_dtypes").bfloat16)
    (file := tmp_path / "box.pkl").write_bytes(written(file.name, array))
    code = (
        "import pathlib, sys; from relight.training.state import formats;"
        "print(formats.load(pathlib.Path(sys.argv[1])).dtype, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, file]) == b"bfloat16 False\n"
