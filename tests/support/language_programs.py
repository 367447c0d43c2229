"""Exporting language models in tests, and what transformers gives for them."""

import torch
from executorch.extension.llm import runner
from tiny_models import letter_tokenizer, token_ids

import multientry
from multientry import recipes

CAPACITY = 32


def exported(model, folder, max_length=CAPACITY, chunk=8, llm_runner=False, **options):
    builder = recipes.causal_lm(model, max_length, chunk=chunk, llm_runner=llm_runner, **options)
    builder.export(verify=False).save(folder / "model.pte")
    return multientry.load(folder / "model.pte")


@torch.no_grad()
def assert_last_logits(actual, model, tokens):
    expected = model(tokens, use_cache=False).logits[:, -1]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_pieces(session, model, sizes=(8, 1, 3, 1, 8, 2, 8, 1)):
    tokens = token_ids(sum(sizes))
    for piece in tokens.split(sizes, dim=1):
        feed = session.step if piece.shape[1] == 1 and session.position() > 9 else session.prefill
        logits = feed(piece)
        assert_last_logits(logits, model, tokens[:, : session.position()])


def greedy(model, prompt, count, **options):
    tokens = model.generate(prompt, max_new_tokens=count, do_sample=False, **options)
    return tokens[0, prompt.shape[1] :].tolist()


def tokenizer_file(folder):
    letter_tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder / "tokenizer.json")


def spoken(stock_runner, prompt, count):
    """The greedy text of one of ExecuTorch's runners."""
    pieces = []
    config = runner.GenerationConfig(echo=False, temperature=0.0, max_new_tokens=count)
    stock_runner.generate(prompt, config, pieces.append)
    return "".join(pieces)
