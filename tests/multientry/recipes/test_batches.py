import pytest
import torch
from language_programs import assert_last_logits, exported
from tiny_models import VOCABULARY, tiny, token_ids

import multientry
from multientry import recipes


@pytest.fixture(scope="module", params=["gemma2", "lfm2"])
def batch(request, tmp_path_factory):
    model = tiny(request.param, attn_implementation="eager", tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[VOCABULARY - 1] = torch.inf
    return model, exported(model, tmp_path_factory.mktemp("batch"), 12, batch=3)


def feed(session, model, held, lengths):
    """Appends this many tokens to each row, and checks each row against the model on it alone."""
    tokens = torch.full((len(held), max(lengths)), -1)
    for row, length in enumerate(lengths):
        tokens[row, :length] = token_ids(length, seed=row + 3 * len(held[row]))
        held[row] += tokens[row, :length].tolist()
    logits = (session.step if max(lengths) == 1 else session.prefill)(tokens)
    assert session.position().tolist() == list(map(len, held))
    for row, length in enumerate(lengths):
        if length:
            assert_last_logits(logits[row, None], model, torch.tensor([held[row]]))


def test_each_row_has_a_position_of_its_own_up_to_a_full_cache(batch):
    model, session, held = batch[0], batch[1].fork(), [[], [], []]
    for lengths in [(8, 1, 3), (1, 1, 1), (1, 0, 1), (2, 7, 0), (0, 2, 5)]:
        feed(session, model, held, lengths)
    with pytest.raises(multientry.Error, match="cache is full"):
        session.step(token_ids(3).T)
    with pytest.raises(multientry.Error, match="follows padding"):
        session.prefill(torch.tensor([[-1, -1], [-1, -1], [-1, 5]]))
    with pytest.raises(multientry.Error, match="one conversation"):
        recipes.generate(session, [5])


def test_one_row_starts_again_even_from_nan_and_the_others_go_on(batch):
    model, session, held = batch[0], batch[1].fork(), [[], [], []]
    feed(session, model, held, (4, 4, 2))
    session.prefill(torch.tensor([[-1, -1], [VOCABULARY - 1] * 2, [-1, -1]]))
    session.rewind(torch.tensor([4, 0, 2]))
    feed(session, model, [held[0], [], held[2]], (1, 2, 3))
    session.reset()
    feed(session, model, [[], [], []], (1, 1, 1))


def test_a_model_that_makes_its_own_mask_is_refused():
    with pytest.raises(multientry.Error, match="cannot keep a position for each row"):
        recipes.causal_lm(tiny("gpt_neo"), 16, batch=2)
