"""Exports a counter, and builds its C binding as a library: `python build.py FOLDER`."""

import subprocess
import sys
from pathlib import Path

import executorch
import torch

import multientry
from multientry.cli import main

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
builder = multientry.Builder()
builder.buffer("total", torch.zeros(4))
builder.method(lambda s, x: s.total.add_(x), example=(torch.ones(4),), name="step")
builder.export("portable").save(folder / "counter.pte")
main(["bindings", str(folder / "counter.pte"), "--language", "c", "-o", str(folder)])

package = Path(*executorch.__path__, "lib/pkgconfig/executorch.pc")
flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", package], text=True).split()
# No code refers to the library of kernels, which registers them as it loads.
flags += ["-Wl,--no-as-needed", "-lexecutorch_kernels_optimized"]
source, library = folder / "counter.cpp", folder / "libcounter.so"
subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", source, "-o", library, *flags], check=True)
