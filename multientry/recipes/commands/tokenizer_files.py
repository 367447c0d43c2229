"""Writing a tokenizer beside the program, and trying it as ExecuTorch's runners read it."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from attrs import frozen
from pytorch_tokenizers import CppHFTokenizer

from multientry.notes import note
from multientry.recipes.commands.runner_form import runner_form
from multientry.recipes.side_files import beside, tokenizer_of
from multientry.state.errors import Error
from multientry.state.files import write_atomically

FOR_RUNNER = "runner.tokenizer.json"
_NAMES = ("tokenizer.json", FOR_RUNNER, "tokenizer_config.json", "chat_template.jinja")
TEXTS = (
    "The river rose in the night, and by morning the old bridge was the only way into town.",
    "I'm sure they'll say: \"DON'T!\" (or won't they?)",
    "Un café très naïf, s'il vous plaît. Größe, año, İstanbul, Łódź, Tiếng Việt.",
    "Привет, мир! Γειά σου κόσμε.",  # noqa: RUF001
    "你好，世界。こんにちは、カタカナ。안녕하세요.",  # noqa: RUF001
    "مرحبا بالعالم. שלום עולם.",
    "नमस्ते दुनिया। สวัสดีชาวโลก",
    "Good 👍🏽, family 👨\u200d👩\u200d👧, flag 🇫🇷, love ❤\ufe0f",
    "cafe\u0301, Vie\u0323\u0302t, n\u0303, \u304b\u3099",
    "\u1112\u1161\u11ab\u1100\u1173\u11af",
    "\ufb01ne \uff21\uff22 x\u00b2 \u00bd \u2026 \u212b no\u00a0break",
    " One space first,  two,    four, and one last ",
    "  def f(x):\n\tif x >= 1_000:\n        return x**2  # 3.14159\r\n\n\n",
    "In 2024, 1234567 people paid $9.99 at https://example.com/a?b=c.",
    "a",
    " ",
    "\n",
)
_SHOWN_TOKENS = 8


@frozen
class TokenizerFiles:
    """`for_runner` is the one to ship, if any loads there."""

    paths: list[Path]
    for_runner: Path | None = None
    starts_with_bos: bool = False


def save_tokenizer(tokenizer: Any, program: Path, logits: int) -> TokenizerFiles:
    """Writes its files beside the program, and removes those of an earlier model."""
    texts, runner_name = dict.fromkeys(_NAMES, ""), None
    if tokenizer is not None:
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        spec |= {"padding": None, "truncation": None}
        # The LLM runner chooses among as many logits as the tokenizer has tokens.
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < logits]
        texts["tokenizer.json"] = json.dumps(spec, ensure_ascii=False)
        texts["tokenizer_config.json"] = json.dumps(tokenizer.special_tokens_map, indent=2)
        if tokenizer.chat_template:
            texts["chat_template.jinja"] = tokenizer.get_chat_template()
        if (best := _best_for_runner(tokenizer, spec)) is not None:
            runner_name = "tokenizer.json" if best is spec else FOR_RUNNER
            texts[runner_name] = json.dumps(best, ensure_ascii=False)
    for name, text in texts.items():
        if text:
            write_atomically(beside(program, name), (text.encode(),))
        else:
            beside(program, name).unlink(missing_ok=True)
    paths = [beside(program, name) for name, text in texts.items() if text]
    if runner_name is None:
        return TokenizerFiles(paths)
    starts_with_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return TokenizerFiles(paths, beside(program, runner_name), starts_with_bos)


def saved_tokenizer(program: Path) -> Any:
    path = tokenizer_of(program)
    config = beside(program, "tokenizer_config.json")
    template = beside(program, "chat_template.jinja")
    try:
        settings = json.loads(config.read_bytes()) if config.exists() else {}
        tokens = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(path),
            chat_template=template.read_text(encoding="utf-8-sig") if template.exists() else None,
            **tokens,
        )
    except Exception as error:
        raise Error(f"Cannot read the tokenizer of {program}: {error}.", "Export again.") from error


def _best_for_runner(tokenizer: Any, spec: dict[str, Any]) -> dict[str, Any] | None:
    """The tokenizer as it is, unless another form differs on fewer texts. None if none loads."""
    texts = [*TEXTS, *_with_added_tokens(spec)]
    best, faults = spec, _faults(tokenizer, spec, texts)
    if faults != [] and spec["model"]["type"] == "BPE":
        other = runner_form(spec)
        fewer = _faults(tokenizer, other, texts)
        if fewer is not None and (faults is None or len(fewer) < len(faults)):
            best, faults = other, fewer
    in_the_app = "Tokenize in the app, with a library that reads the whole of tokenizer.json"
    if faults is None:
        note(
            f"ExecuTorch's runners cannot load this {spec['model']['type']} tokenizer. "
            f"{in_the_app}, and call the file's methods with its tokens."
        )
        return None
    if faults:
        note(
            f"The tokenizer of ExecuTorch's runners differs from transformers' on {len(faults)} of "
            f"{len(texts)} texts. {' '.join(faults[:3])} {in_the_app}, if such text matters."
        )
    return best


def _with_added_tokens(spec: dict[str, Any]) -> Iterator[str]:
    """Tokens that are matched alike need only a few of them tried."""
    by_kind: dict[Any, list[str]] = {}
    for token in spec["added_tokens"]:
        kind = tuple(token[key] for key in ("special", "lstrip", "rstrip", "normalized"))
        by_kind.setdefault(kind, []).append(token["content"])
    for tokens in by_kind.values():
        for token in dict.fromkeys(tokens[:3] + tokens[-1:]):
            yield f"{token}user\nHello {token} there{token}{token}\nAnd?{token}"


def _faults(tokenizer: Any, spec: dict[str, Any], texts: list[str]) -> list[str] | None:
    """A sentence for each text that the runner treats otherwise. None if it cannot load this."""
    runner = CppHFTokenizer()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        path.write_text(json.dumps(spec))
        try:
            runner.load(str(path))
        except RuntimeError:
            return None
    return [fault for text in texts if (fault := _fault(tokenizer, runner, text))]


def _fault(tokenizer: Any, runner: Any, text: str) -> str | None:
    expected = tokenizer.encode(text, add_special_tokens=False)
    try:
        actual = runner.encode(text, 0, 0)
        decoded = b"".join(_piece(runner, token) for token in expected).decode(errors="replace")
    except RuntimeError:
        return f"It fails on {text!r}."
    if actual != expected:
        pairs = enumerate(zip([*actual, None], [*expected, None], strict=False))
        first = next(at for at, (ours, theirs) in pairs if ours != theirs)
        ours, theirs = (tokens[first : first + _SHOWN_TOKENS] for tokens in (actual, expected))
        return f"For {text!r} it gives the tokens {ours} in place of {theirs}."
    # A reply goes on from a prompt, so its first space stays.
    whole = tokenizer.backend_tokenizer.decode(expected, skip_special_tokens=False)
    if decoded not in (whole, f" {whole}"):
        return f"It decodes {whole!r} as {decoded!r}."
    return None


def _piece(runner: Any, token: int) -> bytes:
    """The binding raises for a token that is part of a character, and the error has its bytes."""
    try:
        return runner.decode(token).encode()
    except UnicodeDecodeError as error:
        return error.object
