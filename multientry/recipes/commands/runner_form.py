"""Rewriting a tokenizer.json into the part of that format which ExecuTorch's runners read.

Their tokenizer is a BPE that first cuts the text at added tokens. Of the steps before BPE it knows
Replace, Prepend, Split, Digits and ByteLevel, and its NFC drops accents. A Split by a regular
expression keeps only the matches. It decodes each token alone.
"""

import functools
import json
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers

Step = dict[str, Any]

# Unicode keeps this code point for a program's own use, so no text has it.
_WORD_START = "\ufdd0"
# Each of these treats a character, or one with its marks, alike wherever it stands.
_BY_CHARACTER = ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "Precompiled")
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
_PUNCTUATION = r"[\p{P}!-/:-@\[-`{-~]"


def runner_form(spec: dict[str, Any]) -> dict[str, Any]:
    """The same tokenizer, as near as the runner's steps come. A comparison says how near."""
    spec = dict(spec)
    # The runner adds the start token itself, and fails to load most steps that would.
    spec["post_processor"] = None
    normalizers = [new for step in _steps(spec, "normalizer") for new in _normalizers(step)]
    splits = []
    for step in _steps(spec, "pre_tokenizer"):
        if step["type"] == "Metaspace":
            marking, cutting = _metaspace(step, spec)
            normalizers += marking
            splits += cutting
        else:
            splits.append(_split(step))
    decoders = [new for step in _steps(spec, "decoder") for new in _decoders(step)]
    for key, steps in zip(_LISTS, (normalizers, splits, decoders), strict=True):
        spec[key] = {"type": "Sequence", _LISTS[key]: steps} if steps else None
    return spec


def _steps(spec: dict[str, Any], key: str) -> Iterator[Step]:
    step = spec.get(key)
    if step and step["type"] == "Sequence":
        for inner in step[_LISTS[key]]:
            yield from _steps({key: inner}, key)
    elif step:
        yield step


def _replace(pattern: str, content: str, kind: str = "String") -> Step:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _isolate(pattern: str, kind: str = "Regex") -> Step:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": "Isolated", "invert": False}


def _escaped(text: str) -> str:
    """`re.escape` also escapes spaces and control characters, which RE2 does not take."""
    return "".join(f"\\{c}" if c in r"\^$.|?*+()[]{}" else c for c in text)


def _normalizers(step: Step) -> list[Step]:
    return _spelled_out(json.dumps(step)) if step["type"] in _BY_CHARACTER else [step]


@functools.lru_cache(4)
def _spelled_out(step: str) -> list[Step]:
    """A replacement for each character that the step changes, and each that it joins to a mark."""
    empty = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
    alone = tokenizers.Tokenizer.from_str(json.dumps(empty | {"normalizer": json.loads(step)}))
    normalize = alone.normalizer.normalize_str
    characters = [chr(n) for n in range(1, 0x10000) if not 0xD800 <= n < 0xE000]
    sources = defaultdict(list)
    for character in characters:
        if (normal := normalize(character)) != character:
            sources[normal].append(_escaped(character))
    changes = [_replace("|".join(each), normal, "Regex") for normal, each in sources.items()]
    return changes + [_replace(*pair) for pair in _joined_marks(characters, normalize)]


def _joined_marks(characters: list[str], normalize: Callable[[str], str]) -> list[tuple[str, str]]:
    """Pairs for letters with one mark come first, so that a second mark finds them joined."""
    parts = [unicodedata.decomposition(character).split() for character in characters]
    pairs = [[chr(int(n, 16)) for n in p] for p in parts if len(p) == 2 and p[0][0] != "<"]
    marks = sorted({mark for _, mark in pairs})
    letters = {normalize(letter + mark) for letter, mark in pairs} | {letter for letter, _ in pairs}
    ordered = sorted(letters, key=lambda x: (len(unicodedata.normalize("NFD", x)), x))
    texts = (letter + mark for letter in ordered if len(letter) == 1 for mark in marks)
    return [
        (text, joined)
        for text in texts
        if len(joined := normalize(text)) == 1 and all(normalize(c) == c for c in text)
    ]


def _split(step: Step) -> Step:
    if step["type"] == "Punctuation" and step["behavior"] in ("Isolated", "Contiguous"):
        step = _isolate(_PUNCTUATION + "+" * (step["behavior"] == "Contiguous"))
    if step["type"] == "WhitespaceSplit":
        return _isolate(r"\S+")
    if step["type"] == "Whitespace":
        return _isolate(r"[\p{L}\p{M}\p{N}_]+|[^\p{L}\p{M}\p{N}_\s]+")
    pattern = step.get("pattern", {}).get("Regex")
    if pattern and (step["behavior"], step["invert"]) == ("Removed", True):
        return _isolate(pattern)
    if pattern and step["behavior"] == "Isolated":
        return _isolate(rf"{pattern}|(?:(?!{pattern})[\s\S])+")
    return step


def _decoders(step: Step) -> list[Step]:
    """Stripping the text's first space would strip that of every token."""
    if step["type"] == "Metaspace":
        return [_replace(step["replacement"], " ")]
    return [] if step["type"] == "Strip" else [step]


def _metaspace(step: Step, spec: dict[str, Any]) -> tuple[list[Step], list[Step]]:
    """The normalizers that mark each word's start, and the splits that follow them.

    The text's first word gets a mark, and one after an added token may get none. The runner shows
    its steps each piece between added tokens alone, where the two look alike. So the added tokens
    become words of the vocabulary here, and the splits cut the text at them.
    """
    space, scheme = step["replacement"], step["prepend_scheme"]
    added = sorted(spec["added_tokens"], key=lambda token: -len(token["content"]))
    vocabulary = spec["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    spec |= {"added_tokens": [], "model": spec["model"] | {"vocab": vocabulary}}
    marking, cutting = [], []
    if scheme != "never":
        marking.append({"type": "Prepend", "prepend": _WORD_START})
    for token in added:
        text = token["content"]
        if token["lstrip"] or token["rstrip"]:
            before, after = (r"\s*" * token[side] for side in ("lstrip", "rstrip"))
            marking.append(_replace(before + _escaped(text) + after, text, "Regex"))
        if scheme == "always":
            marking.append(_replace(text, text + _WORD_START))
        cutting.append(_isolate(text, "String"))
    texts = [token["content"] for token in added]
    marking += [_replace(_WORD_START + text, text) for text in texts]
    marking += [
        _replace(f"{_WORD_START}$", "", "Regex"),
        _replace(f"{_WORD_START}[ {space}]?| ", space, "Regex"),
    ]
    if step["split"]:
        cutting.append(_isolate(f"{space}[^{space}]*|[^{space}]+"))
    return marking, cutting
