import json
import os
import pickle
import resource
import signal
import struct

import pytest
import safetensors.torch
import torch

from multientry import Error
from multientry.state.snapshot import Snapshot, read_snapshot

SNAPSHOT = Snapshot({"cache.keys": torch.arange(6.0).view(2, 3), "length": torch.tensor(2)}, "abc")


@pytest.fixture
def path(tmp_path):
    SNAPSHOT.save(tmp_path / "état 1.safetensors")
    return tmp_path / "état 1.safetensors"


def with_metadata(**metadata):
    known = {"format": "multientry.snapshot", "version": "1", "weights": "abc", "complex": "[]"}
    return safetensors.torch.save(dict(SNAPSHOT.buffers), known | metadata)


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def test_the_file_is_plain_safetensors_with_a_version(path):
    torch.testing.assert_close(safetensors.torch.load_file(path), SNAPSHOT.buffers)
    with safetensors.safe_open(path, "pt") as stored:
        assert stored.metadata()["version"] == "1"


@pytest.mark.parametrize(
    "buffers",
    [
        {},
        {"__metadata__": torch.ones(1)},
        {"phase": torch.tensor([1 + 2j], dtype=torch.complex128), "one": torch.tensor(1j)},
        {"odd": torch.tensor([torch.nan, -torch.inf]), "empty": torch.ones(0, 3)},
    ],
)
def test_a_snapshot_reads_back_as_it_was_saved(tmp_path, buffers):
    Snapshot(buffers, "abc").save(tmp_path / "saved")
    found = read_snapshot(tmp_path / "saved")
    torch.testing.assert_close(found.buffers, buffers, rtol=0, atol=0, equal_nan=True)
    assert found.weights == "abc"


def test_a_save_that_fails_midway_leaves_the_earlier_file_whole(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(Error, match=r"Cannot write .*état 1.safetensors: File too large"):
            Snapshot({"large": torch.ones(10_000)}, "abc").save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_save_into_a_missing_folder_names_the_file(tmp_path):
    with pytest.raises(Error, match=r"Cannot write .*missing.*No such file"):
        SNAPSHOT.save(tmp_path / "missing" / "saved")


BAD = {
    "empty": (b"", "is empty"),
    "text": (b"These are some notes.", "is not a snapshot"),
    "pickle": (pickle.dumps({"length": 2}), "is not a snapshot"),
    "weights": (safetensors.torch.save({"w": torch.ones(1)}), "is a safetensors file, but not a"),
    "newer": (with_metadata(version="2"), "has format version 2, .* Upgrade multientry"),
    "no version": (with_metadata(version="one"), "is cut off or damaged"),
    "version zero": (with_metadata(version="0"), "is cut off or damaged"),
    "false pairs": (with_metadata(complex='["length"]'), "is cut off or damaged"),
    "deep": (with_metadata(complex="[" * 100_000), "is cut off or damaged"),
    "huge header": (struct.pack("<Q", 2**60) + b"{}", "is cut off or damaged"),
    "huge tensor": (
        with_header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}),
        "is cut off or damaged",
    ),
}


@pytest.mark.parametrize(("data", "cause"), BAD.values(), ids=BAD)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(path, data, cause):
    path.write_bytes(data)
    with pytest.raises(Error, match=f"état 1.safetensors {cause}"):
        read_snapshot(path)


def test_a_file_cut_off_anywhere_is_refused(path):
    for size in reversed(range(1, path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(Error, match=r"état 1.safetensors is cut off"):
            read_snapshot(path)


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [("pipe", "not a regular"), (".", "not a regular"), ("gone", "No such")]:
        with pytest.raises(Error, match=f"Cannot read .*{cause} file"):
            read_snapshot(tmp_path / name)
