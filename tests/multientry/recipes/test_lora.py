import copy

import peft
import pytest
import torch
from language_programs import assert_last_logits, exported
from tiny_models import tiny, token_ids

import multientry
from multientry import recipes

TOKENS = token_ids(6)


def adapted(seed=0, layers=("q_proj", "down_proj"), **options):
    model = tiny("llama", num_hidden_layers=1)
    torch.manual_seed(seed)
    options = {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=list(layers), **options)
    ).eval()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_is_merged_also_into_a_tied_head_and_the_model_is_left_alone(tmp_path):
    model = adapted(layers=("q_proj", "lm_head"))
    before = copy.deepcopy(model.state_dict())
    session = exported(model, tmp_path)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_last_logits(session.prefill(TOKENS), model, TOKENS)
    assert not any("lora" in name for name in session.state)


def test_tokens_that_were_trained_beside_an_adapter_are_merged(tmp_path):
    model = adapted(trainable_token_indices=TOKENS[0, -2:].tolist())
    for name, weight in model.named_parameters():
        if "trainable_tokens_delta" in name:
            torch.nn.init.normal_(weight, std=0.1)
    assert_last_logits(exported(model, tmp_path).prefill(TOKENS), model, TOKENS)


@pytest.fixture(scope="module")
def swappable(tmp_path_factory):
    return exported(adapted(), tmp_path_factory.mktemp("lora"), lora="state")


def test_an_adapter_in_state_is_swapped_from_its_files(swappable, tmp_path):
    session = swappable.fork()
    assert_last_logits(session.prefill(TOKENS), adapted(), TOKENS)
    for other in (adapted(1), adapted(2, ["q_proj"], r=2, lora_alpha=5, use_rslora=True)):
        other.save_pretrained(tmp_path / "other")
        recipes.load_adapter(session, str(tmp_path / "other"))
        assert_last_logits(session.prefill(TOKENS), other, TOKENS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"r": 8}, "no room for .*lora_A"),
        ({"layers": ["q_proj", "v_proj"]}, "no room for .*v_proj"),
        ({"use_dora": True}, "sets use_dora"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        (None, "Cannot read a LoRA adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(swappable, tmp_path, options, message):
    session = swappable.fork()
    if options:
        adapted(1, **options).save_pretrained(tmp_path)
    with pytest.raises(multientry.Error, match=message):
        recipes.load_adapter(session, tmp_path)
    assert_last_logits(session.prefill(TOKENS), adapted(), TOKENS)


def test_the_base_is_quantised_and_the_adapter_is_not():
    program = recipes.causal_lm(adapted(), 8, chunk=1, lora="state").export(quantize="int8")
    dtypes = {c.names[0]: c.dtype for c in program.constants if c.names}
    assert {dtypes[name] for name in dtypes if name.endswith("base_layer.weight")} == {"int8"}
    assert {dtypes[name] for name in dtypes if ".lora_" in name} == {"float32"}


def test_what_is_no_lora_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(multientry.Error, match="PromptTuningConfig"):
        recipes.causal_lm(peft.get_peft_model(tiny("llama"), config), 8)
    with pytest.raises(multientry.Error, match="needs an adapter"):
        recipes.causal_lm(tiny("llama"), 8, lora="state")
