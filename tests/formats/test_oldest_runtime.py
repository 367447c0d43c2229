"""A file says which ExecuTorch it needs. CI runs this on the oldest version too."""

import pytest
import torch
import torch.nn.functional as F
from editing import Draft
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.runtime import Runtime
from executorch.version import __version__
from torch import nn

import multientry
from multientry.lowering.emit.versions import NEW_KERNELS
from multientry.sessions.loading import read_manifest

IS_OLDEST = __version__.startswith("1.5.")


def exported(method, path, backend="xnnpack"):
    builder = multientry.Builder(nn.ModuleDict({"layer": nn.Linear(4, 4)}))
    builder.method(method, example=(torch.ones(2, 4),), name="run")
    builder.export(backend).save(path)
    return path


def test_the_new_kernels_are_all_that_the_versions_differ_in():
    names = Runtime.get().operator_registry.operator_names
    stock = {name for name in names if name.startswith(("aten::", "executorch_prim::"))}
    assert stock & NEW_KERNELS == (set() if IS_OLDEST else NEW_KERNELS)
    assert len(stock - NEW_KERNELS) == 235


@pytest.mark.parametrize("backend", ["portable", "xnnpack", [XnnpackPartitioner()]])
def test_most_files_run_on_the_oldest(tmp_path, backend):
    path = exported(lambda s, x: s.layer(x).cos().cumsum(0), tmp_path / "a.pte", backend)
    assert read_manifest(path).runtime == "1.5.1"


@pytest.mark.skipif(IS_OLDEST, reason="It cannot export these.")
@pytest.mark.parametrize(
    ("method", "backend"),
    [
        (
            lambda s, x: F.interpolate(x.repeat(1, 1, 20, 20), 2, None, "bicubic", antialias=True),
            "portable",
        ),
        (lambda s, x: F.gelu(x, approximate="tanh"), [XnnpackPartitioner()]),
    ],
    ids=["kernel", "XNNPACK node"],
)
def test_a_new_feature_needs_the_new_version(tmp_path, method, backend):
    assert read_manifest(exported(method, tmp_path / "a.pte", backend)).runtime == "1.6.0"


def test_a_runtime_that_is_too_old_says_which_is_needed(tmp_path):
    path = exported(lambda s, x: x.cumsum(0), tmp_path / "a.pte")
    draft = Draft(path.read_bytes(), "run")
    draft.plan.operators[0].name = "aten::future"
    draft.edit_manifest(lambda manifest: manifest.update(runtime="1.10.0"))
    path.write_bytes(draft.bytes())
    with pytest.raises(multientry.Error, match=r"needs ExecuTorch 1.10.0 or newer. Upgrade"):
        multientry.load(path)
