import threading

import pytest
from cpp_programs import Heavy, ramp
from session_programs import saved
from torch.testing import assert_close

import multientry
from multientry.sessions.binding import thread_count


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    count = thread_count()
    yield
    multientry.set_num_threads(count)


def test_loaded_sessions_go_on_with_another_number_of_threads(tmp_path, state):
    model = Heavy().requires_grad_(False)
    session = multientry.load(saved(model.builder(), tmp_path / "heavy.pte", state=state))
    for count in (3, 1, 2):
        session.first(ramp(1, 1024, start=count))
        model.first(ramp(1, 1024, start=count))
        fork = session.fork()
        multientry.set_num_threads(count)
        assert thread_count() == count
        assert_close((session.third(), fork.second()), (model.third(), model.second()))


def test_the_number_can_change_while_another_thread_calls(tmp_path):
    model, results = Heavy().requires_grad_(False), []
    session = multientry.load(saved(model.builder(), tmp_path / "heavy.pte"))
    caller = threading.Thread(target=lambda: results.extend(session.third() for _ in range(20)))
    caller.start()
    for count in (3, 1, 2, 1):
        multientry.set_num_threads(count)
    caller.join()
    assert_close(results, [model.third()] * 20)


@pytest.mark.parametrize("count", [0, -1, 257, 2**40, 2.0, "2", None, True])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(multientry.Error, match="Pass an int from 1 to 256"):
        multientry.set_num_threads(count)
