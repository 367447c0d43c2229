import copy
import sys

import pytest
import torch
from language_programs import CAPACITY, assert_last_logits, assert_pieces, exported, greedy
from tiny_models import VOCABULARY, tiny, token_ids

import multientry
from multientry import recipes


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, path = tiny("llama"), tmp_path_factory.mktemp("llama") / "model.pte"
    builder = recipes.causal_lm(model, max_length=CAPACITY, chunk=8)
    builder.export().save(path)
    return model, builder, path


@pytest.fixture
def model(llama):
    return llama[0]


@pytest.fixture
def session(llama):
    return multientry.load(llama[2])


@pytest.mark.parametrize(
    "kind", ["mistral", "gemma2", "qwen3", "mixtral", "gpt2", "opt", "bloom", "gpt_neo"]
)
def test_an_architecture_gives_the_logits_and_tokens_of_transformers(kind, tmp_path):
    model = tiny(kind, **{"attn_implementation": "eager"} if kind == "gemma2" else {})
    session = exported(model, tmp_path)
    assert_pieces(session, model)
    session.reset()
    prompt = token_ids(11, seed=1)
    assert list(recipes.generate(session, prompt, 12)) == greedy(model, prompt, 12)


def test_the_file_matches_its_builder_on_any_calls(llama):
    _, builder, path = llama
    multientry.verify(builder, path, sequences=2)


def test_the_app_can_read_the_position_and_the_sizes(session):
    assert (session.position(), session.capacity(), session.chunk()) == (0, CAPACITY, 8)
    assert session.prefill(token_ids(5)).shape == (1, VOCABULARY)
    assert session.position() == 5


def test_rewinding_forgets_the_later_tokens(model, session):
    kept, other = token_ids(7), token_ids(2, seed=1)
    session.prefill(kept)
    session.prefill(token_ids(8, seed=2))
    session.rewind(4)
    assert_last_logits(session.prefill(other), model, torch.cat([kept[:, :4], other], 1))


def test_reset_leaves_healthy_rows_unwritten(session):
    session.prefill(token_ids(8))
    keys = session.state["cache.layers.0.keys"].clone()
    session.reset()
    assert session.position() == 0
    assert keys.any() and torch.equal(session.state["cache.layers.0.keys"], keys)


@pytest.mark.parametrize("kind", ["qwen3", "bloom"])
def test_rows_that_are_not_finite_do_not_outlive_a_rewind(kind, tmp_path):
    model = tiny(kind, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[VOCABULARY - 1] = torch.inf
    session = exported(model, tmp_path)
    tokens, poison = token_ids(4), torch.full((1, 6), VOCABULARY - 1)
    session.prefill(tokens[:, :3])
    assert session.prefill(poison).isnan().all()
    session.rewind(3)
    assert_last_logits(session.step(tokens[:, 3:]), model, tokens)
    session.prefill(poison)
    session.reset()
    assert all(session.state[name].isfinite().all() for name in session.state)
    assert_last_logits(session.prefill(tokens), model, tokens)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("prefill", token_ids(3), "cache is full.*capacity of 32"),
        ("step", torch.tensor([[VOCABULARY]]), "outside the vocabulary"),
        ("prefill", torch.tensor([[4, -1]]), "outside the vocabulary"),
        ("rewind", 31, "cannot go forward"),
        ("rewind", -1, "negative position"),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(session, method, argument, message):
    list(recipes.generate(session, token_ids(30), 0))
    before = {name: session.state[name].clone() for name in session.state}
    with pytest.raises(multientry.Error, match=message):
        session.call(method, argument)
    assert all(torch.equal(session.state[name], value) for name, value in before.items())


def test_a_bfloat16_model_in_training_computes_in_float32_and_is_left_alone(tmp_path):
    model = tiny("gpt2").bfloat16().train()
    before = copy.deepcopy(model)
    session = exported(model, tmp_path, chunk=1)
    assert model.training and model.config.to_dict() == before.config.to_dict()
    assert model.config._attn_implementation == before.config._attn_implementation
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    tokens = token_ids(2)
    session.prefill(tokens[:, :1])
    assert_last_logits(session.step(tokens[:, 1:]), before.float().eval(), tokens)


def test_rotary_positions_that_change_with_length_work_up_to_the_change(tmp_path):
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = tiny("llama", rope_parameters=rotary, max_position_embeddings=8)
    assert_last_logits(exported(model, tmp_path, 8).prefill(token_ids(8)), model, token_ids(8))
    with pytest.raises(multientry.Error, match=r"rotary_emb uses 'dynamic'.*max_length=8 or less"):
        recipes.causal_lm(model, max_length=9)


@pytest.mark.parametrize(
    ("make", "max_length", "message"),
    [
        (lambda: tiny("gpt2"), 65, "positions for 64 tokens"),
        (lambda: tiny("bert"), 8, "BertLMHeadModel"),
        (lambda: tiny("t5"), 8, "Use recipes.encoder_decoder"),
        (lambda: tiny("llama").model, 8, "LlamaModel gives no logits"),
        (lambda: tiny("llama").to("meta"), 8, "meta device"),
        (lambda: tiny("llama"), 0, "max_length is 0"),
        (lambda: tiny("llama"), 10**12, "would pass the limit"),
        (lambda: torch.nn.Linear(1, 1), 8, "takes a transformers model"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(make, max_length, message):
    with pytest.raises(multientry.Error, match=message):
        recipes.causal_lm(make(), max_length=max_length)


def test_generating_gives_the_same_tokens_again_after_reset(model, session):
    for prompt in (token_ids(19), token_ids(1, seed=3)):
        assert list(recipes.generate(session, prompt[0].tolist(), 10)) == greedy(model, prompt, 10)
        session.reset()


def test_generating_ends_with_a_stop_token(model, session):
    prompt = token_ids(4)
    stop = greedy(model, prompt, 5)[-1]
    expected = greedy(model, prompt, 20, eos_token_id=stop)
    assert list(recipes.generate(session, prompt, stop=stop)) == expected


def test_the_models_own_end_token_stops_by_default(model, session):
    end = model.config.eos_token_id
    assert list(recipes.generate(session, [5], choose=lambda logits: end)) == [end]


def test_a_generator_that_is_dropped_leaves_just_what_it_yielded(model, session):
    prompt, more = token_ids(4), token_ids(3, seed=1)
    first = next(recipes.generate(session, prompt))
    history = torch.cat([prompt, torch.tensor([[first]]), more], 1)
    assert list(recipes.generate(session, more, 6)) == greedy(model, history, 6)


def test_generating_into_a_full_cache_is_an_error_after_the_tokens_that_fit(session):
    tokens = recipes.generate(session, token_ids(CAPACITY - 2), stop=())
    next(tokens), next(tokens)
    with pytest.raises(multientry.Error, match="cache is full"):
        next(tokens)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ("hello", "list of token ids"),
        ([1.5], "list of token ids"),
        ([[1], [2]], r"shape \(2, 1\)"),
        ([5] * 33, "too full for a prompt of 33"),
        ([5] * 9 + [VOCABULARY], "outside the vocabulary"),
    ],
)
def test_a_bad_prompt_is_refused_whole(session, prompt, message):
    with pytest.raises(multientry.Error, match=message):
        recipes.generate(session, prompt)
    assert session.position() == 0


def test_every_large_weight_of_gpt2_is_quantised():
    program = recipes.causal_lm(tiny("gpt2"), 16, llm_runner=False).export(quantize="int8")
    layers = [c for c in program.constants if any(".c_" in name for name in c.names)]
    assert {c.dtype for c in layers if c.names[0].endswith("weight")} == {"int8"}


def test_a_choice_of_experts_costs_no_copy_of_the_cache():
    costs = recipes.causal_lm(tiny("mixtral"), 32, chunk=4, llm_runner=False).export().costs
    assert costs["step"].copies == costs["prefill"].copies == ()


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    for name in {"transformers", *sys.modules}:
        if name.partition(".")[0] == "transformers":
            monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(multientry.Error, match=r"multientry\[transformers\]"):
        recipes.causal_lm(torch.nn.Identity(), 8)
