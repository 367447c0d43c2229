import runpy
import subprocess
from pathlib import Path

import torch
from cpp_apps import build
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp"


def script(name, *arguments):
    runpy.run_path(str(EXAMPLE / name))["main"]([str(argument) for argument in arguments])


def save_tiny_model(folder):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "Q: {{ messages[0].content }} A:"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.5,
    )
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def test_the_cmake_app_streams_what_transformers_generates(tmp_path, capsys):
    source, folder = tmp_path / "model", tmp_path / "build"
    model, tokenizer = save_tiny_model(source)
    script("export.py", folder, "--model", source, "--max-length", 192)
    build(EXAMPLE, folder)
    capsys.readouterr()
    script("prompt.py", "Où est la gare ? " * 8, "--model", source)
    prompt = capsys.readouterr().out

    def chat(limit):
        command = [folder / "chat", folder / "chat.pte", str(limit)]
        return subprocess.run(command, input=prompt.encode(), capture_output=True)

    tokens = torch.tensor([[int(token) for token in prompt.split()]])
    assert tokens.shape[1] > 128, "The prompt takes more than one chunk."
    reply = model.generate(tokens, max_new_tokens=20, do_sample=False)[0, tokens.shape[1] :]
    assert len(reply) == 20
    done = chat(20)
    assert done.returncode == 0, done.stderr
    assert done.stdout.decode(errors="replace") == tokenizer.decode(reply) + "\n"

    full = chat(100)
    assert full.returncode == 1
    assert b"step refused the call, and wrote nothing" in full.stderr
