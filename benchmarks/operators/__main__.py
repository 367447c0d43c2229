"""Ranks the operators by our time over eager's, with a copy in and out: `make speed-sweep`."""

import fnmatch
import statistics
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import multientry
from benchmarks.machine import prepare_process
from benchmarks.operators.cases import CASES, Case
from benchmarks.timing import cpu_seconds

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def exported(function: Any, case: Case, is_dynamic: bool, path: Path) -> Any:
    shape, dim = case.size
    size = Dim("n", min=max(shape[dim] // 4, 1), max=shape[dim] + 1)
    shapes = (tuple({dim: size} for _ in range(case.count)),) if is_dynamic else None
    builder = multientry.Builder(function if isinstance(function, torch.nn.Module) else None)
    builder.method(
        lambda s, tensors: function(*tensors),
        example=(case.inputs(),),
        dynamic_shapes=shapes,
        name="run",
    )
    builder.export(verify=False).save(path)
    return multientry.load(path)


@torch.no_grad()
def timed(case: Case, is_dynamic: bool, folder: Path) -> dict[str, float]:
    """The CPU-seconds of our call and of eager's, once their results are seen to agree."""
    torch.manual_seed(0)
    function, inputs = case.make(), case.inputs()
    session = exported(function, case, is_dynamic, folder / "operator.pte")

    def eager() -> list[torch.Tensor]:
        return [x.clone() for x in tree_leaves(function(*(x.clone() for x in inputs)))]

    for ours, exact in zip(tree_leaves(session.run(inputs)), eager(), strict=True):
        largest = exact.nan_to_num(0, 0, 0).abs().max() if exact.dtype != torch.bool else 0
        torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-5 * float(largest))
    return cpu_seconds({"ours": lambda: session.run(inputs), "eager": eager})


@app.command()
def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="Names or globs. All by default.")
    ] = None,
    fixed: Annotated[bool, typer.Option(help="Export with fixed sizes.")] = True,
    dynamic: Annotated[bool, typer.Option(help="Export with one dynamic size.")] = True,
) -> None:
    """Time each operator on one thread, and list the slowest first."""
    prepare_process()
    chosen = [n for n in CASES if any(fnmatch.fnmatch(n, pattern) for pattern in names or ["*"])]
    if not chosen:
        raise typer.BadParameter("No operator has such a name.")
    for is_dynamic in [False] * fixed + [True] * dynamic:
        times, label = {}, "dynamic" if is_dynamic else "fixed"
        for name in chosen:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    times[name] = timed(CASES[name], is_dynamic, Path(folder))
            except multientry.Error as error:
                print(f"{name} is refused with {label} sizes: {error.cause}")
            except AssertionError as error:
                error.add_note(f"{name} differs from eager with {label} sizes.")
                raise
        ratios = {name: each["ours"] / each["eager"] for name, each in times.items()}
        print(f"{f'With {label} sizes':32}{'ours, µs':>10}{'eager, µs':>10}{'ratio':>8}")
        for name in sorted(ratios, key=ratios.__getitem__, reverse=True):
            ours, eager = (1e6 * seconds for seconds in times[name].values())
            print(f"{name:32}{ours:10,.0f}{eager:10,.0f}{ratios[name]:8.2f}")
        if ratios:
            mean, slow = (
                statistics.geometric_mean(ratios.values()),
                sum(r > 3 for r in ratios.values()),
            )
            print(f"The geometric mean of {len(ratios)} is {mean:.2f}, and {slow} are over 3.\n")


if __name__ == "__main__":
    app()
