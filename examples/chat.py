"""A terminal chat. /new starts another conversation, Ctrl-C cuts a reply short, Ctrl-D quits."""

import argparse
import contextlib
import itertools
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import multientry
from multientry import recipes


class Chat:
    """A conversation. The system prompt is read once, and kept as a snapshot."""

    def __init__(self, session: Any, tokenizer: Any, system: str) -> None:
        self.session, self.tokenizer = session, tokenizer
        self.system = {"role": "system", "content": system}
        self.opening = tokenizer.apply_chat_template([self.system])["input_ids"]
        recipes.generate(session, self.opening, 0)
        self.snapshot = session.snapshot()
        self.start_over()

    def start_over(self) -> None:
        self.session.restore(self.snapshot)
        self.messages, self.cached = [self.system], list(self.opening)

    def reply(self, question: str, max_new_tokens: int) -> Iterator[int]:
        messages = [*self.messages, {"role": "user", "content": question}]
        encoded = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        prompt = encoded["input_ids"]
        # A template may spell an earlier turn otherwise than the model did, so the cache is kept
        # only as far as the two agree.
        kept = sum(itertools.takewhile(bool, map(operator.eq, self.cached, prompt[:-1])))
        self.session.rewind(kept)
        self.cached = prompt[:kept]
        tokens = recipes.generate(self.session, prompt[kept:], max_new_tokens)
        answer = []
        try:
            for token in tokens:
                answer.append(token)
                yield token
        finally:
            self.cached = prompt + answer
            text = self.tokenizer.decode(answer, skip_special_tokens=True)
            self.messages = [*messages, {"role": "assistant", "content": text}]


class Printer(TextStreamer):
    """Prints whole characters as they come, without the controls that a terminal would obey."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        controls = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})
        super().on_finalized_text(text.translate(controls), stream_end)


def converse(chat: Chat, max_new_tokens: int) -> None:
    printer = Printer(chat.tokenizer, skip_special_tokens=True)
    while True:
        question = input("> ").strip()
        if question == "/new":
            chat.start_over()
        elif question:
            try:
                with contextlib.closing(chat.reply(question, max_new_tokens)) as tokens:
                    for token in tokens:
                        printer.put(torch.tensor([token]))
            except KeyboardInterrupt:
                pass
            except multientry.Error as error:
                print(f"\n{error}\nType /new to start another conversation.", file=sys.stderr)
            printer.end()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--system", default="You are a helpful assistant. Answer briefly.")
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    options = parser.parse_args(arguments)

    precision = options.quantize or "float32"
    path = Path(f"{Path(options.model).name}-{options.max_length}-{precision}.pte")
    if not path.exists():
        print(f"Exporting {path}, which later runs reuse.", file=sys.stderr)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        builder = recipes.causal_lm(model, max_length=options.max_length)
        builder.export(quantize=options.quantize).save(path)
        del model, builder

    chat = Chat(multientry.load(path), AutoTokenizer.from_pretrained(options.model), options.system)
    print(__doc__, file=sys.stderr)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        converse(chat, options.max_new_tokens)
    print()


if __name__ == "__main__":
    main()
