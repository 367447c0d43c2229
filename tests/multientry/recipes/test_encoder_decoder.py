import pytest
import torch
from tiny_models import VOCABULARY, tiny, token_ids

import multientry
from multientry import recipes


def sound(seed):
    return torch.randn(1, 8, 20, generator=torch.Generator().manual_seed(seed))


def samples(count):
    return torch.randn(1, count, generator=torch.Generator().manual_seed(count))


INPUTS = {
    "t5": [token_ids(12), token_ids(1, seed=1), token_ids(5, seed=2)],
    "bart": [token_ids(12), token_ids(3, seed=1)],
    "whisper": [sound(0), sound(1)],
    "moonshine": [samples(4000), samples(895), samples(2345)],
}


@pytest.fixture(scope="module", params=list(INPUTS))
def exported(request, tmp_path_factory):
    model, path = tiny(request.param), tmp_path_factory.mktemp(request.param) / "model.pte"
    longest = INPUTS[request.param][0].shape[1]
    builder = recipes.encoder_decoder(model, max_length=16, max_input_length=longest, chunk=4)
    builder.export().save(path)
    return model, INPUTS[request.param], builder, path


@torch.no_grad()
def test_each_input_in_turn_gives_the_logits_of_transformers(exported):
    model, inputs, _, path = exported
    session, tokens = multientry.load(path), token_ids(16, seed=5)
    for source in inputs:
        expected = model(source, decoder_input_ids=tokens, use_cache=False).logits
        session.encode(source)
        for piece in tokens.split([4, 1, 1, 3, 4, 2, 1], dim=1):
            logits = (session.step if piece.shape[1] == 1 else session.prefill)(piece)
            torch.testing.assert_close(
                logits, expected[:, session.position() - 1], rtol=1e-4, atol=2e-4
            )


def test_greedy_tokens_are_those_of_transformers(exported):
    from transformers import GenerationMixin

    model, inputs, _, path = exported
    session = multientry.load(path)
    for source in inputs:
        # Whisper's own generate wraps this one in prompts and segments.
        start, *expected = GenerationMixin.generate(model, source, max_new_tokens=10)[0].tolist()
        session.encode(source)
        assert session.start_token() == start
        assert list(recipes.generate(session, [start], 10)) == expected


def test_decoding_needs_an_input_also_after_reset(exported):
    _, inputs, _, path = exported
    session = multientry.load(path)
    for _ in range(2):
        with pytest.raises(multientry.Error, match="Call encode first"):
            session.step(token_ids(1))
        session.encode(inputs[0])
        first = session.step(token_ids(1))
        session.rewind(0)
        assert torch.equal(session.step(token_ids(1)), first)
        session.reset()


@pytest.mark.parametrize("exported", ["t5"], indirect=True)
def test_a_bad_input_leaves_the_last_one_in_place(exported):
    _, inputs, _, path = exported
    session = multientry.load(path)
    session.encode(inputs[0])
    session.step(token_ids(1))
    with pytest.raises(multientry.Error, match="outside the vocabulary"):
        session.encode(torch.tensor([[3, VOCABULARY]]))
    assert session.position() == 1
    assert session.state["cache.input_length"] == inputs[0].shape[1]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"max_length": 8}, "Use recipes.causal_lm"),
        ("bart", {"max_length": 8, "max_input_length": 40}, "smaller max_input_length"),
        ("moonshine", {"max_length": 8}, "max_input_length that counts samples"),
        ("whisper", {"max_length": 33}, "positions for 32 tokens"),
        ("whisper", {"max_length": 8, "example": torch.zeros(1, 8, 7)}, "another example"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(kind, options, message):
    with pytest.raises(multientry.Error, match=message):
        recipes.encoder_decoder(tiny(kind), **options)


@torch.no_grad()
def test_rows_that_are_not_finite_do_not_spoil_the_next_input(tmp_path):
    model, source = tiny("t5"), token_ids(2) % (VOCABULARY - 1)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.get_decoder().get_input_embeddings().weight[VOCABULARY - 1] = torch.inf
    builder = recipes.encoder_decoder(model, max_length=16, max_input_length=3)
    builder.export().save(tmp_path / "model.pte")
    session = multientry.load(tmp_path / "model.pte")
    session.encode(source)
    assert session.prefill(torch.full((1, 6), VOCABULARY - 1)).isnan().all()
    session.encode(source)
    expected = model(source, decoder_input_ids=source, use_cache=False).logits[:, -1]
    torch.testing.assert_close(session.prefill(source), expected, rtol=1e-4, atol=2e-4)
