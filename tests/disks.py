"""A small real disk that a test can fill. Mounting it takes root."""

import errno
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(folder, size_mib=32):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_mib}m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def full(disk, spare_bytes=0):
    """Take all the disk's room, but for `spare_bytes`."""
    filler = disk / "filler"
    try:
        with filler.open("wb", buffering=0) as file:
            with pytest.raises(OSError) as refusal:
                while True:
                    file.write(bytes(2**20))
            assert refusal.value.errno == errno.ENOSPC
            file.truncate(file.tell() - spare_bytes)
        yield
    finally:
        filler.unlink()
