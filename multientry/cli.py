"""The `multientry` command. Each command imports what it needs, so that help comes at once."""

import io
import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from multientry.state.errors import Error, ErrorWithCode
from multientry.terminal import printable

CHECK_FAILED = 1
BAD_INPUT = 2

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Target = Annotated[
    str,
    Argument(
        metavar="FILE:BUILDER",
        help="A Python file or module, and in it a Builder or a function that returns one.",
    ),
]
Program = Annotated[Path, Argument(metavar="PROGRAM", help="A .pte file.")]


class _CheckFailed(Error):
    """The command ran, and found the program wrong."""


@app.callback()
def _options(
    context: typer.Context,
    debug: Annotated[bool, Option("--debug", help="Show libraries' logs and tracebacks.")] = False,
) -> None:
    """Export, check and look into ExecuTorch programs whose methods share state."""
    context.obj["debug"] = debug
    if not debug:
        context.with_resource(_quiet())


@app.command()
def export(
    target: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A transformers model, by its name on the Hub or its folder. Or FILE:BUILDER: a "
            "Python file or module, and in it a Builder or a function that returns one.",
        ),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The .pte file to write.")],
    backend: Annotated[
        Literal["xnnpack", "portable"], Option(help="What runs the operators.")
    ] = "xnnpack",
    state: Annotated[
        Literal["shared", "caller"], Option(help="Whether the runtime or the caller holds state.")
    ] = "shared",
    quantize: Annotated[Literal["int8", "int4"] | None, Option(help="Shrink the weights.")] = None,
    max_length: Annotated[
        int | None, Option(min=1, help="How many tokens a model's cache holds. By default, 2048.")
    ] = None,
    chunk: Annotated[
        int | None, Option(min=1, help="The most tokens that a model takes in one call.")
    ] = None,
    ring: Annotated[
        bool, Option("--ring", help="Keep only the window of a model's sliding-window layers.")
    ] = False,
    cache: Annotated[
        Literal["float16", "int8"] | None, Option(help="Shrink a model's keys and values.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(help="A file of typical text, to quantise a model with less loss.")
    ] = None,
    verify: Annotated[bool, Option(help="Compare the new program with eager PyTorch.")] = True,
) -> None:
    """Export a transformers model, or a builder's methods, to one program."""
    _check_output(output, source=Path(target.rpartition(":")[0]))
    from multientry import exporting

    options = {"backend": backend, "state": state, "quantize": quantize, "verify": verify}
    given: dict[str, Any] = {
        "max_length": max_length,
        "chunk": chunk,
        "ring": ring,
        "calibration": calibration,
    }
    given["cache"] = cache
    model_options = {name: value for name, value in given.items() if value}
    is_model = exporting.names_a_model(target)
    if model_options and not is_model:
        flag = next(iter(model_options)).replace("_", "-")
        raise Error(f"--{flag} is for a transformers model.", f"Set it in the code of {target}.")
    with _showing_a_mismatch():
        if not is_model:
            exporting.export_builder(target, output, options)
        elif not exporting.export_model(target, output, options, model_options):
            raise _CheckFailed(
                f"{output} differs from eager PyTorch, so do not use it.",
                "This is a bug in multientry. Please report it, with the model's name.",
            )


@app.command()
def chat(
    program: Program,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The longest reply.")] = None,
    temperature: Annotated[float | None, Option(help="0 picks the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from this much probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="1 is none.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Chat with an exported language model. It samples as the model's own settings say."""
    from multientry.sessions.loading import read_manifest

    read_manifest(program)
    from multientry.recipes.common import require_libraries

    require_libraries("transformers")
    from multientry.recipes.commands.chat import converse

    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    converse(program, system, max_new_tokens, repetition_penalty=repetition_penalty, **settings)


@app.command()
def transcribe(
    program: Program,
    audio: Annotated[
        Path, Argument(metavar="AUDIO", help="A recording of any length, in any usual format.")
    ],
    language: Annotated[
        str | None, Option(help="The language spoken, such as fr. By default it is detected.")
    ] = None,
    translate: Annotated[bool, Option("--translate", help="Write the text in English.")] = False,
    prompt: Annotated[
        str | None, Option(help="Text to take as said before, such as the spelling of names.")
    ] = None,
    form: Annotated[
        Literal["txt", "srt", "vtt", "json"], Option("--format", help="All but txt have times.")
    ] = "txt",
) -> None:
    """Print the words of a recording, with an exported model of speech."""
    from multientry.recipes.common import require_libraries

    require_libraries("av", "tokenizers")
    from multientry.recipes.commands.transcribe import print_transcript

    print_transcript(program, audio, form, language, translate, prompt)


@app.command()
def verify(target: Target, program: Program) -> None:
    """Replay calls on a program and in eager PyTorch. Exits 1 if they differ."""
    from multientry.sessions.loading import read_manifest

    # A bad file is refused before the user's module spends time on loading a model.
    read_manifest(program)
    from multientry import verification
    from multientry.targets import find_builder

    with _showing_a_mismatch():
        _say(str(verification.verify(find_builder(target), program)))


@app.command()
def inspect(
    program: Program,
    as_json: Annotated[bool, Option("--json", help="Print everything, for scripts.")] = False,
    picture: Annotated[
        Path | None, Option(help="Draw the arenas into this .png, .svg or .pdf file.")
    ] = None,
    method: Annotated[
        list[str] | None, Option(help="A method to draw. Repeat it for several.")
    ] = None,
    operators: Annotated[
        Path | None, Option(help="Write the kernels to this file, for a selective build.")
    ] = None,
) -> None:
    """Show a program's methods, state, constants and costs, and audit it."""
    if method and picture is None:
        raise Error("--method chooses what to draw.", "Add --picture FILE.")
    for output in filter(None, (picture, operators)):
        _check_output(output, source=program)
    from multientry.inspection.report import examine
    from multientry.inspection.tables import show_report

    report = examine(program)
    if operators is not None:
        from multientry.state.files import write_atomically

        write_atomically(operators, [",".join(report.kernels()).encode()])
    if picture is not None:
        from multientry.inspection.picture import draw

        draw(report, picture, method or ())
    if as_json:
        print(report.to_json())
    else:
        show_report(report)
    if report.findings and report.manifest:
        raise _CheckFailed(f"{program} fails the audit. {report.findings[0]}", "Export it again.")


@app.command()
def profile(
    program: Program,
    method: Annotated[
        str | None, Argument(metavar="[METHOD]", help="The method to run. By default, each.")
    ] = None,
    trace: Annotated[Path | None, Option(help="Also write this JSON file, for Perfetto.")] = None,
    threads: Annotated[int | None, Option(min=1, help="By default, the runtime's choice.")] = None,
) -> None:
    """Run a method, and show its time by line of source and by operator."""
    if trace is not None:
        _check_output(trace, source=program)
    from multientry.profiling.command import profiles
    from multientry.profiling.report import save_trace
    from multientry.sessions.methods import set_num_threads

    if threads is not None:
        set_num_threads(threads)
    outcomes = list(profiles(program, method))
    done = [outcome for outcome in outcomes if not isinstance(outcome, Error)]
    if not done and isinstance(outcomes[0], Error):
        raise outcomes[0]
    _say("\n\n".join(map(str, outcomes)))
    if trace is not None:
        save_trace(done, trace)
        _say(f"\nWrote {trace}, which ui.perfetto.dev opens.")


@app.command()
def bindings(
    program: Program,
    language: Annotated[Literal["c", "cpp", "kotlin", "swift"], Option(help="The app's language.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write the code to.")],
    name: Annotated[
        str | None, Option(metavar="CLASS", help="The class's name. By default, the file's.")
    ] = None,
) -> None:
    """Write typed code with which an app calls a program."""
    from multientry.bindings import write_bindings

    for path in write_bindings(program, language, output, name):
        _say(f"Wrote {path}.")


@app.command()
def header(
    program: Program,
    output: Annotated[Path, Option("--output", "-o", help="The header to write.")],
    name: Annotated[
        str | None, Option(metavar="CLASS", help="The class's name. By default, the file's.")
    ] = None,
) -> None:
    """Write a typed C++ header for a program."""
    _check_output(output, source=program)
    from multientry.header import write_header

    write_header(program, output, name)
    _say(f"Wrote {output}.")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code. A failure is one line on stderr, and any code."""
    options = {"debug": False}
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return app(arguments, "multientry", standalone_mode=False, obj=options) or 0
    except Exception as error:
        if options["debug"]:
            traceback.print_exc()
        if isinstance(error, typer.TyperException):
            message = f"{getattr(error, 'format_message', error.__str__)()} See --help."
        elif isinstance(error, Error):
            message = str(error)
        else:
            message = f"{type(error).__name__}: {error} (multientry --debug shows where.)"
        lines = (line.strip() for line in message.split("\n"))
        print(f"multientry: {printable(' '.join(filter(None, lines)))}", file=sys.stderr)
        if isinstance(error, ErrorWithCode):
            print("", *map(printable, error.code.splitlines()), sep="\n", file=sys.stderr)
        return CHECK_FAILED if isinstance(error, _CheckFailed) else BAD_INPUT


def _say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n")


def _check_output(output: Path, source: Path) -> None:
    """Refuses before the work, which may take minutes, what would fail or do harm after it."""
    if output.is_dir():
        raise Error(f"Cannot write {output}: it is a folder.", "Name a file.")
    if not output.parent.is_dir():
        raise Error(f"Cannot write {output}: there is no folder {output.parent}.", "Make it first.")
    if output.exists() and source.exists() and output.samefile(source):
        raise Error(f"Cannot write {output}: it is this command's input.", "Name another file.")


@contextmanager
def _showing_a_mismatch() -> Iterator[None]:
    try:
        yield
    except Error as error:
        # Its module takes seconds to import, which a quick refusal must not wait for.
        if type(error).__name__ != "Mismatch":
            raise
        _say(str(error))
        raise _CheckFailed(error.summary) from error  # type: ignore[attr-defined]


@contextmanager
def _quiet() -> Iterator[None]:
    """Drops what libraries log, from Python or C++. A terminal still gets progress bars."""
    on_terminal = sys.stderr.isatty()
    with open(os.dup(2), "w", errors="backslashreplace") as stderr, open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 2)
        logging.disable(logging.WARNING)
        try:
            with redirect_stderr(stderr if on_terminal else io.StringIO()):
                yield
        finally:
            logging.disable(logging.NOTSET)
            os.dup2(stderr.fileno(), 2)
