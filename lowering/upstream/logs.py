"""Dropping the warnings that torchao logs as it is imported, which `executorch.exir` does.

They are about torchao's own code and its CUDA kernels, so a user can do nothing about them.
"""

import logging
import re

_NOISE = {
    "torch.utils._pytree": r"<enum '(KernelPreference|ScaleCalculationMode)'> is an Enum subclass",
    "torchao": r"Failed to load .*\b_C_(cutlass|mxfp8)",
}


def _is_wanted(record: logging.LogRecord) -> bool:
    return not re.match(_NOISE[record.name], record.getMessage())


def drop_torchao_noise() -> None:
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_wanted)
