import itertools
import json
import math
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


def with_trimmed(shape, fill):
    return with_metadata(trimmed=json.dumps({"cache.keys": {"shape": shape, "fill": fill}}))


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def test_the_file_is_plain_safetensors_with_a_version(path):
    torch.testing.assert_close(safetensors.torch.load_file(path), SNAPSHOT.buffers)
    with safetensors.safe_open(path, "pt") as stored:
        assert stored.metadata()["version"] == "2"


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
            Snapshot({"large": torch.arange(10_000)}, "abc").save(path)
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
    "newer": (with_metadata(version="3"), "has format version 3, .* Upgrade multientry"),
    "no checksum": (with_metadata(version="2"), "is cut off or damaged"),
    "small shape": (with_trimmed([1, 3], "00000000"), "is cut off or damaged"),
    "other rank": (with_trimmed([9], "00000000"), "is cut off or damaged"),
    "short fill": (with_trimmed([9, 3], "00"), "is cut off or damaged"),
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


def test_a_change_to_any_byte_is_refused(path):
    good = path.read_bytes()
    for place, bits in itertools.product(range(len(good)), (1, 3, 32, 255)):
        path.write_bytes(good[:place] + bytes([good[place] ^ bits]) + good[place + 1 :])
        with pytest.raises(Error, match=r"état 1.safetensors"):
            read_snapshot(path)


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("rest", [0, 7])
@pytest.mark.parametrize("filled", [(2, 5, 16), (3, 64, 2), (1, 1, 1), (0, 0, 0), (3, 64, 16)])
def test_only_the_filled_part_is_stored(tmp_path, dtype, rest, filled):
    cache = torch.full((16, 64, 3), rest, dtype=getattr(torch, dtype)).permute(2, 1, 0)
    cache[tuple(map(slice, filled))] = torch.arange(math.prod(filled)).view(filled) % 50 + 8
    Snapshot({"cache": cache}, "abc").save(tmp_path / "saved")
    assert safetensors.torch.load_file(tmp_path / "saved")["cache"].shape[:3] == filled
    assert torch.equal(read_snapshot(tmp_path / "saved").buffers["cache"], cache)


@pytest.mark.parametrize(("rest", "odd"), [(0.0, -0.0), (torch.nan, 0.0), (-torch.inf, torch.nan)])
def test_trimming_keeps_every_bit(tmp_path, rest, odd):
    values = torch.full((4000,), rest)
    values[9] = odd
    Snapshot({"values": values}, "abc").save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 1000
    found = read_snapshot(tmp_path / "saved").buffers["values"]
    assert torch.equal(found.view(torch.int32), values.view(torch.int32))


@pytest.mark.parametrize("padding", [0, 8])
def test_a_complex_buffer_is_aligned_wherever_the_file_has_it(tmp_path, padding):
    Snapshot({"phase": torch.ones(3, dtype=torch.complex128)}, "a" * padding).save(tmp_path / "a")
    assert read_snapshot(tmp_path / "a").buffers["phase"].data_ptr() % 16 == 0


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
