"""The stock runner, through its Python binding."""

import pytest
import torch
from executorch.extension.llm.runner import TextLLMRunner
from language_programs import assert_last_logits, spoken, tokenizer_file
from tiny_models import letter_tokenizer, tiny, token_ids

import multientry
from multientry import recipes

TOKENIZER = letter_tokenizer()
LONG = "A prompt of several chunks."


@pytest.fixture(scope="module", params=["llama", "jamba"])
def exported(request, tmp_path_factory):
    model, folder = tiny(request.param, eos_token_id=[0, 1]), tmp_path_factory.mktemp("runner")
    recipes.causal_lm(model, 64, chunk=8).export().save(folder / "model.pte")
    return model, folder


def runner(folder):
    return TextLLMRunner(str(folder / "model.pte"), tokenizer_file(folder))


@torch.no_grad()
def continued(model, text, count):
    """Without transformers' cache, which is wrong for Jamba."""
    tokens = TOKENIZER.encode(text)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return TOKENIZER.decode(tokens[-count:])


def test_long_prompts_several_turns_and_a_reset_give_the_models_text(exported):
    model, folder = exported
    stock = runner(folder)
    first = spoken(stock, LONG, 6)
    assert first == continued(model, LONG, 6)
    # The runner never feeds the last token of a reply.
    assert spoken(stock, "And?", 6) == continued(model, f"{LONG}{first[:-1]}And?", 6)
    stock.reset()
    assert spoken(stock, "x", 6) == continued(model, "x", 6)


def test_a_full_context_is_an_error_and_a_reset_recovers(exported):
    model, folder = exported
    stock = runner(folder)
    with pytest.raises(RuntimeError):
        spoken(stock, "a" * 62, 8)
    stock.reset()
    assert spoken(stock, LONG, 4) == continued(model, LONG, 4)


@pytest.mark.parametrize("count", [1, 5])
def test_forward_at_the_start_trusts_nothing_in_memory(exported, count):
    model, folder = exported
    session, tokens = multientry.load(folder / "model.pte"), token_ids(count + 1)
    for name, value in session.state.items():
        session.state[name] = value.fill_(torch.nan if value.is_floating_point() else -(2**62))
    session.forward(tokens[:, :count], torch.tensor([0]))
    assert_last_logits(session.forward(tokens[:, count:], torch.tensor([count])), model, tokens)
    assert all(value.isfinite().all() for value in session.state.values())
    with pytest.raises(multientry.Error, match="cannot go forward"):
        session.forward(tokens[:, :1], torch.tensor([count + 2]))


def test_a_quantised_file_gives_a_sessions_text_and_ends_with_its_end_token(tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    text = continued(model, LONG, 20)
    end = next(letter for letter in text if letter != text[0])
    model.generation_config.eos_token_id = [2, *TOKENIZER.encode(end)]
    recipes.causal_lm(model, 64, chunk=1).export(quantize="int8").save(tmp_path / "model.pte")
    tokens = list(
        recipes.generate(multientry.load(tmp_path / "model.pte"), TOKENIZER.encode(LONG), 20)
    )
    assert len(tokens) < 20 and spoken(runner(tmp_path), LONG, 20) == TOKENIZER.decode(tokens)


def names(builder):
    return [entry.name for entry in builder._declarations.entry_points]


def test_a_users_method_takes_the_place_of_a_new_one_once():
    builder = recipes.causal_lm(tiny("llama"), 8)
    before = names(builder)
    builder.constant("get_eos_ids", [7])
    assert sorted(names(builder)) == sorted(before)
    for name in ("get_eos_ids", "prefill"):
        with pytest.raises(multientry.Error, match="already a method"):
            builder.constant(name, 1)


@pytest.mark.parametrize("name", ["decode", "forward"])
def test_the_runner_refuses_a_file_in_which_it_would_call_another_method(name, tmp_path):
    builder = recipes.causal_lm(tiny("llama", num_hidden_layers=1), 8, chunk=1)
    with pytest.warns(UserWarning, match=f"would call your {name}"):
        builder.method(lambda s, x: x + 1, example=(token_ids(1),), name=name)
    builder.export().save(tmp_path / "model.pte")
    assert multientry.load(tmp_path / "model.pte").call(name, torch.tensor([[1]])) == 2
    with pytest.raises(RuntimeError):
        runner(tmp_path)
