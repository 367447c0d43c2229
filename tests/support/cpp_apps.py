"""Building C++ against the ExecuTorch wheel's CMake package, and running it."""

import json
import subprocess
from pathlib import Path

import executorch
import torch

EXECUTORCH = Path(next(iter(executorch.__path__)))
STRICT = "-Wall -Wextra -Werror -fno-exceptions -fsanitize=address"


def run(*command, check=True):
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, errors="replace"
    )
    assert not check or done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-8000:]}"
    return done


def build(source, folder, targets=("all",), **variables):
    """Builds a CMake project with every warning an error, and with the address sanitizer."""
    variables |= {"CMAKE_PREFIX_PATH": EXECUTORCH, "CMAKE_CXX_FLAGS": STRICT}
    run("cmake", "-S", source, "-B", folder, *(f"-D{k}={v}" for k, v in variables.items()))
    run("cmake", "--build", folder, "--parallel", "2", "--target", *targets)


def shown(*command):
    """What an app printed with `show` of show.h: a list of values for each label."""
    values = {}
    for line in run(*command).stdout.split("\n")[:-1]:
        label, value = json.loads(line)
        values.setdefault(label, []).append(value)
    return values


def state_of(label, model):
    """What `show_state` prints for a session that is in the model's state."""
    return {f"{label} {name}": [buffer] for name, buffer in model.named_buffers()}


def assert_shown(values, expected):
    assert values.keys() == expected.keys()
    for label, wanted in expected.items():
        for got, want in zip(values[label], wanted, strict=True):
            if isinstance(want, torch.Tensor):
                assert not isinstance(got, dict), (label, got)
                got = torch.tensor(got, dtype=want.dtype)
                torch.testing.assert_close(got, want, msg=lambda why, at=label: f"{at}: {why}")
            else:
                assert got == want, label
