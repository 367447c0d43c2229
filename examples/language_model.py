"""Exports a language model, and checks that its greedy tokens are those of transformers."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import multientry
from multientry import recipes

PROMPTS = ["Why is the sky blue?", "Write a haiku about rain."]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default="language_model.pte")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--max-new-tokens", type=int, default=40)
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    recipes.causal_lm(model, max_length=options.max_length).export().save(options.output)
    session = multientry.load(options.output)

    for text in options.prompts:
        if tokenizer.chat_template:
            turn = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        else:
            prompt = tokenizer.encode(text)
        tokens = list(recipes.generate(session, prompt, options.max_new_tokens))
        session.reset()

        expected = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=options.max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
        )[0, len(prompt) :].tolist()
        print(f"{text!r} -> {tokenizer.decode(tokens)!r}")
        if tokens != expected:
            sys.exit(f"transformers gives {tokenizer.decode(expected)!r}")
        print(f"All {len(tokens)} tokens equal those of transformers.")


if __name__ == "__main__":
    main()
