"""The files that lie beside an exported model."""

from pathlib import Path

from multientry.state.errors import Error


def beside(program: Path, name: str) -> Path:
    return program.with_name(f"{program.stem}.{name}")


def tokenizer_of(program: Path) -> Path:
    path = beside(program, "tokenizer.json")
    if not path.is_file():
        raise Error(
            f"There is no {path} beside the program.",
            "Export with `multientry export MODEL`, or copy the model's tokenizer.json there.",
        )
    return path
