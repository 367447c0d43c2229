import io

import pytest
import torch
from tiny_models import letter_tokenizer, tiny

import multientry


@pytest.fixture
def saved(tmp_path):
    model, tokenizer = tiny("llama", num_hidden_layers=1), letter_tokenizer()
    model.save_pretrained(tmp_path / "tiny")
    tokenizer.save_pretrained(tmp_path / "tiny")
    return model, tokenizer


def answer(model, tokenizer, *turns):
    roles = ["system", *["user", "assistant"] * len(turns)]
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)
    return tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)


def test_the_language_model_gives_transformers_tokens_for_two_prompts(example, saved, capsys):
    example("language_model")["main"](["--model", "tiny", "--max-length", "96"])
    assert capsys.readouterr().out.count("tokens equal those of transformers") == 2
    assert multientry.load("language_model.pte").capacity() == 96


def test_the_chat_remembers_starts_over_and_survives_a_full_cache(
    example, saved, capsys, monkeypatch
):
    def chat(*lines):
        monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
        options = ["--system", "Be kind.", "--max-length", "80", "--max-new-tokens", "10"]
        example("chat")["main"](["--model", "tiny", *options])
        return capsys.readouterr()

    def screen(*replies):
        return "".join(f"> {reply}" for reply in (*replies, "\n")).replace("\x1b", "")

    first = answer(*saved, "Be kind.", "Hello")
    second = answer(*saved, "Be kind.", "Hello", first, "And?")
    alone = answer(*saved, "Be kind.", "And?")
    assert second != alone
    printed = chat("Hello", "And?", "/new", "And?")
    assert printed.out == screen(f"{first}\n", f"{second}\n", "", f"{alone}\n")

    printed = chat("Hello", "long " * 20, "And?")
    assert "Exporting" not in printed.err and "too full" in printed.err
    assert printed.out == screen(f"{first}\n", "\n", f"{second}\n")


def test_the_chat_prints_no_control_characters(example, capsys):
    tokenizer = letter_tokenizer()
    printer = example("chat")["Printer"](tokenizer)
    printer.put(torch.tensor(tokenizer.encode("a\x1b[2Jb")))
    printer.end()
    assert capsys.readouterr().out == "a[2Jb\n"
