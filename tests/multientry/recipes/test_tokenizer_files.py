"""The tokenizer that ExecuTorch's runners get gives transformers' tokens, or export says not."""

import json
import warnings

import pytest
import transformers
from pytorch_tokenizers import CppHFTokenizer

from multientry.notes import Note
from multientry.recipes.commands.tokenizer_files import TEXTS, save_tokenizer

PLAIN = ["Hello there, old bridge.", "Un café très naïf", "two  spaces and 1234", "Привет, мир!"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
BY_BYTES = ["GPT2", "GPTNeoX", "Qwen2", "Cohere", "CodeGen", "Roberta", "Whisper"]
BY_WORDS = ["Llama", "Gemma"]


def trained(family):
    """A small tokenizer with the steps of this family's class."""
    kind = getattr(transformers, f"{family}Tokenizer")
    small = kind().train_new_from_iterator([*TEXTS, *PLAIN] * 3, 700, show_progress=False)
    model = json.loads(small.backend_tokenizer.to_str())["model"]
    if family not in BY_WORDS:
        return small
    words = dict.fromkeys([*model["vocab"], *BYTES])
    merges = list(map(tuple, model["merges"]))
    return kind(vocab={word: number for number, word in enumerate(words)}, merges=merges)


def saved(tokenizer, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Note)
        files = save_tokenizer(tokenizer, folder / "chat.pte", len(tokenizer))
    return files, " ".join(str(each.message) for each in caught if each.category is Note)


@pytest.mark.parametrize("family", BY_BYTES + BY_WORDS)
def test_the_runner_gives_the_tokens_of_transformers_or_export_says_so(family, tmp_path):
    tokenizer = trained(family)
    files, notes = saved(tokenizer, tmp_path)
    runner = CppHFTokenizer()
    runner.load(str(files.for_runner))

    def agrees(text):
        return runner.encode(text, 0, 0) == tokenizer.encode(text, add_special_tokens=False)

    assert all(map(agrees, PLAIN))
    assert "differs" in notes or all(map(agrees, TEXTS))
    if family == "Llama":
        assert (files.for_runner.name, notes) == ("chat.runner.tokenizer.json", "")


def test_a_tokenizer_that_the_runner_cannot_load_is_named(tmp_path):
    (tmp_path / "chat.runner.tokenizer.json").write_text("of an earlier model")
    files, notes = saved(transformers.T5Tokenizer(), tmp_path)
    assert files.for_runner is None and "cannot load this Unigram tokenizer" in notes
    assert not (tmp_path / "chat.runner.tokenizer.json").exists()
