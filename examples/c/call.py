"""Calls the library that build.py made, as Dart, Rust or C# would: `python call.py FOLDER`."""

import ctypes
import sys
from pathlib import Path

folder = Path(sys.argv[1]).resolve()
library = ctypes.CDLL(folder / "libcounter.so")
library.counter_last_error.restype = ctypes.c_char_p


class StepResult(ctypes.Structure):
    _fields_ = (("value", ctypes.POINTER(ctypes.c_float)),)


def check(code: int) -> None:
    if code:
        sys.exit(library.counter_last_error(session).decode())


session, result = ctypes.c_void_p(), StepResult()
check(library.counter_load(bytes(folder / "counter.pte"), ctypes.byref(session)))
for _ in range(2):
    check(library.counter_step(session, (ctypes.c_float * 4)(1, 2, 3, 4), ctypes.byref(result)))
    print(result.value[:4])
library.counter_free(session)
