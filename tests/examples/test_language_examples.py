import pytest
from tiny_models import letter_tokenizer, tiny

import multientry


@pytest.fixture
def saved(tmp_path):
    model, tokenizer = tiny("llama", num_hidden_layers=1), letter_tokenizer()
    model.save_pretrained(tmp_path / "tiny")
    tokenizer.save_pretrained(tmp_path / "tiny")
    return model, tokenizer


def test_the_language_model_gives_transformers_tokens_for_two_prompts(example, saved, capsys):
    example("language_model")["main"](["--model", "tiny", "--max-length", "96"])
    assert capsys.readouterr().out.count("tokens equal those of transformers") == 2
    assert multientry.load("language_model.pte").capacity() == 96
