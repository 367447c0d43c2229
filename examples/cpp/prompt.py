"""Prints the token ids of a question, for chat.cpp to read. A real app links a tokenizer."""

import argparse

from transformers import AutoTokenizer


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    turn = [{"role": "user", "content": options.question}]
    print(*tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False))


if __name__ == "__main__":
    main()
