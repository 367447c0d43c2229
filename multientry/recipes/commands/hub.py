"""Loading a model and its tokenizer by name or from a folder, with errors that say what to do."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from multientry.notes import note
from multientry.state.errors import Error
from multientry.state.files import write_atomically

# In order of preference: a model of vision and language may also load as one of text alone.
_CLASSES = {
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING": "AutoModelForSpeechSeq2Seq",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING": "AutoModelForSeq2SeqLM",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING": "AutoModelForImageTextToText",
    "MODEL_FOR_CAUSAL_LM_MAPPING": "AutoModelForCausalLM",
}
_BY_BUILDER = "Load it yourself in a Python file, pass it to a recipe, and export FILE:BUILDER."


def loader_for(source: str) -> str:
    """Gives the name of the class that loads the model. It reads only the config."""
    config = _config(_base_of(source))
    names = [name for key, name in _CLASSES.items() if type(config) in getattr(transformers, key)]
    # The decoder of an encoder-decoder can be saved alone, under the same type of config.
    if not config.is_encoder_decoder and len(names) > 1:
        names = [name for name in names if "Seq2Seq" not in name] or names
    if not names:
        raise Error(f"{source} is a {config.model_type}, which generates no text.", _BY_BUILDER)
    return names[0]


def load_model(source: str, loader: str) -> Any:
    """The model in float32. A folder with a LoRA adapter gives its base with the adapter in it."""
    with _explained(source):
        load = getattr(transformers, loader).from_pretrained
        # The file is checked against this model, and fused attention leaves out some models' caps.
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        model, report = load(source, trust_remote_code=False, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise Error(
            f"{source} lacks weights that a {type(model).__name__} needs, such as {missing[0]}.",
            "Name a checkpoint that was trained to generate text.",
        )
    return model


def load_tokenizer(source: str) -> Any:
    """None, with a warning, if the model has none that an app could read."""
    for place in dict.fromkeys((source, _base_of(source))):
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=False)
        except Exception:
            continue
        # Without its files, a tokenizer may load with nothing but special tokens.
        if tokenizer.is_fast and len(tokenizer) > len(tokenizer.added_tokens_decoder):
            return tokenizer
    note(f"{source} has no tokenizer that converts to a tokenizer.json.")
    return None


def save_tokenizer(tokenizer: Any, program: Path, logits: int) -> list[Path]:
    """Writes its files beside the program, and removes those of an earlier model."""
    texts = dict.fromkeys(("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"), "")
    if tokenizer is not None:
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        # The LLM runner chooses among as many logits as the tokenizer has tokens.
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < logits]
        texts["tokenizer.json"] = json.dumps(spec, ensure_ascii=False)
        texts["tokenizer_config.json"] = json.dumps(tokenizer.special_tokens_map, indent=2)
        if tokenizer.chat_template:
            texts["chat_template.jinja"] = tokenizer.get_chat_template()
    for name, text in texts.items():
        if text:
            write_atomically(beside(program, name), (text.encode(),))
        else:
            beside(program, name).unlink(missing_ok=True)
    return [beside(program, name) for name, text in texts.items() if text]


def saved_tokenizer(program: Path) -> Any:
    path = beside(program, "tokenizer.json")
    if not path.is_file():
        raise Error(
            f"There is no {path} beside the program.",
            "Export with `multientry export MODEL`, or copy the model's tokenizer.json there.",
        )
    config, template = (
        beside(program, n) for n in ("tokenizer_config.json", "chat_template.jinja")
    )
    try:
        settings = json.loads(config.read_bytes()) if config.exists() else {}
        tokens = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
        return transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(path),
            chat_template=template.read_text(encoding="utf-8") if template.exists() else None,
            **tokens,
        )
    except Exception as error:
        raise Error(f"Cannot read the tokenizer of {program}: {error}.", "Export again.") from error


def beside(program: Path, name: str) -> Path:
    return program.with_name(f"{program.stem}.{name}")


def _base_of(source: str) -> str:
    with _explained(source):
        adapter = transformers.utils.find_adapter_config_file(source)
        return (
            json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] if adapter else source
        )


def _config(source: str) -> Any:
    with _explained(source):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(source)
    kind = settings.get("model_type")
    if kind not in transformers.CONFIG_MAPPING and "auto_map" in settings:
        raise Error(
            f"{source} needs code of its own, which this command does not run.", _BY_BUILDER
        )
    if kind is None:
        raise Error(
            f"{source} has no config.json that names a model_type.", "Name a transformers model."
        )
    with _explained(source):
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    is_path = source.count("/") > 1 or source.startswith((".", "/", "~")) or not source
    if is_path and not os.path.isdir(source):
        raise Error(f"{source} is not a folder.", "Name a model on the Hub, or its folder.")
    try:
        yield
    except Exception as error:
        causes, cause = set(), error
        while cause is not None:
            causes.add(type(cause).__name__)
            cause = cause.__cause__  # type: ignore[assignment]
        if "GatedRepoError" in causes:
            raise Error(
                f"{source} is a gated model.",
                "Ask for access on its page of the Hugging Face Hub, then run: hf auth login",
            ) from error
        if causes & {"RepositoryNotFoundError", "HFValidationError"}:
            raise Error(
                f"{source} is neither a folder nor a model on the Hugging Face Hub.",
                "Check the name. For a private model, run: hf auth login",
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise Error(f"Cannot load {source}: {reason}", "Check the name and the files.") from error
