"""A conversation as tokens, by the model's chat template."""

from typing import Any

from multientry.state.errors import Error

Message = dict[str, Any]
_MARK = "¶"


def prompt_for(tokenizer: Any, messages: list[Message]) -> list[int]:
    """The tokens after which the model writes its reply."""
    if not tokenizer.chat_template:
        return tokenizer.encode("".join(message["content"] for message in messages))
    text = _rendered(tokenizer, messages, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False)


def reply_ends(tokenizer: Any) -> list[int]:
    """The tokenizer's end token, and the one with which the template closes the model's turn."""
    ends = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}
    # Some templates leave the last turn open, and close it only when another follows.
    for messages in ([question, answer], [question, answer, question]):
        if not tokenizer.chat_template:
            break
        try:
            _, mark, after = _rendered(tokenizer, messages).rpartition(_MARK)
        except Error:
            continue
        if mark and after.strip():
            starts = tokenizer.added_tokens_encoder.items()
            closing = [(len(text), n) for text, n in starts if after.lstrip().startswith(text)]
            return ends + [token for _, token in sorted(closing)[-1:]]
    return ends


def _rendered(tokenizer: Any, messages: list[Message], **options: Any) -> str:
    render = tokenizer.apply_chat_template
    try:
        # The template of a model that also takes pictures may read only lists of parts.
        if _MARK not in render([{"role": "user", "content": _MARK}], tokenize=False):
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return render(messages, tokenize=False, **options)
    except Exception as error:
        raise Error(f"The chat template refuses this conversation: {error}.") from error
