"""The terminal chat of `multientry chat`."""

import contextlib
import itertools
import math
import operator
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from attrs import evolve

from multientry.recipes.commands import turns
from multientry.recipes.commands.tokenizer_files import saved_tokenizer
from multientry.recipes.commands.turns import Message
from multientry.recipes.generation import decoding
from multientry.recipes.generation.options import Options, settings_of
from multientry.sessions.session import load
from multientry.state.errors import Error
from multientry.terminal import printable, without_controls

_HELP = "/new starts another conversation, Ctrl-C cuts a reply short, and Ctrl-D quits."
# Old turns go before a reply starts, unless it has this many tokens, or a quarter of the cache.
_ROOM_FOR_A_REPLY = 256


class Chat:
    """A conversation. `dropped` counts the old turns that the last reply had no room for."""

    def __init__(self, session: Any, tokenizer: Any, system: str | None, options: Options) -> None:
        self.session, self.tokenizer = session, tokenizer
        self.settings = settings_of(session)
        # That limit is for one text, and a conversation has the cache's.
        self.settings.pop("max_length", None)
        self.stop = {*session.stop_tokens(), *turns.reply_ends(tokenizer)}
        self.options = evolve(options, stop=self.stop, sample=self.settings.get("do_sample"))
        self.opening = [{"role": "system", "content": system}] if system else []
        self.messages = self.opening
        self.dropped = 0
        # The tokens that the session holds.
        self.cached: list[int] = []

    def reply(self, question: str) -> Generator[int, None, None]:
        asked = messages = [*self.messages, {"role": "user", "content": question}]
        limit = self.options.max_new_tokens or self.settings.get("max_new_tokens", math.inf)
        room = min(_ROOM_FOR_A_REPLY, self.session.capacity() // 4) or 1
        answer: list[int] = []
        self.dropped = 0
        try:
            # A reply that fills the cache goes on after more turns have gone.
            while len(answer) < limit and not (answer and answer[-1] in self.stop):
                messages, prompt = self._fitted(messages, min(len(answer) + room, limit))
                for token in self._continued(prompt + answer, limit - len(answer)):
                    answer.append(token)
                    yield token
        finally:
            if answer:
                text = self.tokenizer.decode(answer, skip_special_tokens=True)
                self.messages = [*messages, {"role": "assistant", "content": text}]
                self.dropped = (len(asked) - len(messages)) // 2

    def _fitted(self, messages: list[Message], room: int) -> tuple[list[Message], list[int]]:
        """Drops the oldest questions and answers, until their prompt leaves this much room."""
        prompt = turns.prompt_for(self.tokenizer, messages)
        while len(prompt) + room > self.session.capacity() and messages[len(self.opening) + 1 :]:
            messages = self.opening + messages[len(self.opening) + 2 :]
            prompt = turns.prompt_for(self.tokenizer, messages)
        return messages, prompt

    def _continued(self, prompt: list[int], limit: float) -> Iterator[int]:
        """The next tokens, until the reply ends or the cache is full."""
        capacity = self.session.capacity()
        if len(prompt) >= capacity:
            raise Error(
                f"The cache is too full: this turn alone needs more than its {capacity} tokens.",
                "Write less, or export with a larger --max-length.",
            )
        kept = self._keep_start_of(prompt)
        options = evolve(self.options, max_new_tokens=None if limit == math.inf else int(limit))
        tokens = decoding.reply(self.session, prompt[:kept], prompt[kept:], options, self.settings)
        self.cached = prompt.copy()
        for token in itertools.islice(tokens, capacity - len(prompt)):
            self.cached.append(token)
            yield token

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
        super().on_finalized_text(without_controls(text), stream_end)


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
    options = Options(max_new_tokens=max_new_tokens, **settings)
    tokenizer = saved_tokenizer(program)
    chat = Chat(session, tokenizer, system, options)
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
        print(f"[{problem}]")
    elif len(times) > 1:
        print(f"[{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s]")
    if chat.dropped:
        oldest = "oldest turn" if chat.dropped == 1 else f"{chat.dropped} oldest turns"
        kept = " The system prompt stays." if chat.opening else ""
        print(f"[The cache was full, so the chat dropped its {oldest}.{kept}]")
    sys.stdout.flush()
