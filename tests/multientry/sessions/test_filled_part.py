"""A snapshot and a fork cost the part of the state that is filled."""

import pickle
import sys

import pytest
import torch
from cpp_programs import Cache, resident_bytes
from session_programs import assert_state_is, saved

import multientry

STATE_BYTES = sum(buffer.nbytes for buffer in Cache().buffers())


@pytest.fixture
def session(tmp_path, state):
    return advance(multientry.load(saved(Cache().builder(), tmp_path / "a.pte", state=state)), 32)


def advance(session, steps):
    for _ in range(steps):
        session.step()
    return session


def test_a_snapshot_at_32_of_2048_is_small_and_restores_over_fuller_state(session, tmp_path):
    snapshot = session.snapshot()
    snapshot.save(tmp_path / "saved")
    assert len(pickle.dumps(snapshot)) < 0.03 * STATE_BYTES
    assert (tmp_path / "saved").stat().st_size < 0.03 * STATE_BYTES
    for source in (snapshot, tmp_path / "saved"):
        advance(session, 2016).restore(source)
        assert_state_is(session, Cache().after(32))


def test_a_snapshots_buffers_are_whole_and_can_be_edited(session):
    snapshot, model = session.snapshot(), Cache().after(32)
    torch.testing.assert_close(snapshot.buffers, dict(model.named_buffers()))
    snapshot.buffers["values"][3, 1000] = model.values[3, 1000] = 5
    session.restore(snapshot)
    assert_state_is(session, model)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_forks_take_memory_only_for_what_is_filled(session):
    session.fork()
    before = resident_bytes()
    forks = [session.fork() for _ in range(40)]
    assert resident_bytes() - before < 0.25 * STATE_BYTES * len(forks)
    assert_state_is(advance(forks[0], 3), Cache().after(35))
    assert_state_is(forks[1], Cache().after(32))
