"""The terminal chat of `multientry chat`."""

import contextlib
import itertools
import operator
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
import transformers

from multientry.recipes.commands import hub
from multientry.recipes.generation.decoding import config_of, generate
from multientry.recipes.generation.sampling import Sampler
from multientry.sessions.session import load
from multientry.state.errors import Error
from multientry.terminal import printable

_HELP = "/new starts another conversation, Ctrl-C cuts a reply short, and Ctrl-D quits."
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


class Chat:
    """A conversation. `options` go to `generate`."""

    def __init__(self, session: Any, tokenizer: Any, system: str | None, **options: Any) -> None:
        self.session, self.tokenizer, self.options = session, tokenizer, options
        self.opening = [{"role": "system", "content": system}] if system else []
        self.stop = {*session.stop_tokens(), tokenizer.eos_token_id} - {None}
        self.messages = self.opening
        # The tokens that the session holds.
        self.cached: list[int] = []

    def reply(self, question: str) -> Generator[int, None, None]:
        messages = [*self.messages, {"role": "user", "content": question}]
        prompt = self._prompt(messages)
        kept = self._keep_start_of(prompt)
        tokens = generate(self.session, prompt[kept:], stop=self.stop, **self.options)
        answer = []
        try:
            for token in tokens:
                answer.append(token)
                yield token
        finally:
            self.cached = prompt + answer
            text = self.tokenizer.decode(answer, skip_special_tokens=True)
            self.messages = [*messages, {"role": "assistant", "content": text}]

    def _prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        if not self.tokenizer.chat_template:
            return self.tokenizer.encode("".join(message["content"] for message in messages))
        render = self.tokenizer.apply_chat_template
        try:
            # The template of a model that also takes pictures may read only lists of parts.
            if "¶" not in render([{"role": "user", "content": "¶"}], tokenize=False):
                messages = [
                    m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages
                ]
            return render(messages, add_generation_prompt=True)["input_ids"]
        except Exception as error:
            raise Error(f"The chat template refuses this conversation: {error}.") from error

    def _keep_start_of(self, prompt: list[int]) -> int:
        """A template may spell an earlier turn otherwise than the model did."""
        kept = sum(itertools.takewhile(bool, map(operator.eq, self.cached, prompt[:-1])))
        try:
            self.session.rewind(kept)
        except Error:  # State that cannot go back reads the conversation again.
            self.session.reset()
            kept = 0
        self.cached = prompt[:kept]
        return kept


class _Printer(transformers.TextStreamer):
    """Prints whole characters as they come, without the controls that a terminal would obey."""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(text.translate(_CONTROLS), stream_end)


def converse(
    program: Path, system: str | None, max_new_tokens: int | None, **settings: Any
) -> None:
    """Reads questions from stdin until it ends. `settings` are those of sampling."""
    session: Any = load(program)
    is_decoder = hasattr(session, "stop_tokens") and not hasattr(session, "encode")
    if not is_decoder or torch.is_tensor(session.position()):
        raise Error(
            f"{program} is not a language model that holds one conversation.",
            "Export a decoder with `multientry export MODEL`.",
        )
    config = config_of(session)
    if config.get("do_sample"):
        settings["sample"] = True
    elif settings["repetition_penalty"] is None:
        settings["repetition_penalty"] = config.get("repetition_penalty")
    Sampler(config, **{"sample": None} | settings)  # Refuses a bad setting before the first turn.
    tokenizer = hub.saved_tokenizer(program)
    chat = Chat(session, tokenizer, system, max_new_tokens=max_new_tokens, **settings)
    if not tokenizer.chat_template:
        print("The model has no chat template, so it continues your text.")
    print(_HELP)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            question = input("> ").strip()
            if question == "/new":
                chat.messages = chat.opening
            elif question:
                _answer(chat, question)
    print()


def _answer(chat: Chat, question: str) -> None:
    printer, times, problem = _Printer(chat.tokenizer, skip_special_tokens=True), [], None
    try:
        with contextlib.closing(chat.reply(question)) as tokens:
            for token in tokens:
                times.append(time.perf_counter())
                printer.put(torch.tensor([token]))
    except KeyboardInterrupt:
        pass
    except Error as error:
        problem = printable(" ".join(str(error).split()))
    printer.end()
    if problem:
        print(f"[{problem} Type /new to start another conversation, or write less.]")
    elif len(times) > 1:
        print(f"[{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s]")
    sys.stdout.flush()
