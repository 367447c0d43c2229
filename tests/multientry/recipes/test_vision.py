import pytest
import torch
from executorch.extension.llm import runner
from language_programs import greedy, spoken, tokenizer_file
from tiny_models import PICTURE, letter_tokenizer, tiny

import multientry
from multientry import recipes


@pytest.mark.parametrize("kind", ["llava", "internvl"])
def test_the_multimodal_runner_gives_the_text_of_transformers_for_each_picture(kind, tmp_path):
    model, tokenizer, path = tiny(kind), letter_tokenizer(), tmp_path / "model.pte"
    torch.nn.init.normal_(list(model.model.multi_modal_projector.parameters())[-2], std=2.0)
    recipes.vision_language(model, 48, chunk=8).export().save(path)
    stock, texts = runner.MultimodalRunner(str(path), tokenizer_file(tmp_path)), set()
    prompt = torch.tensor([tokenizer.encode("See:") + [PICTURE] * 4 + tokenizer.encode("What?")])
    for pixels in torch.randn(2, 1, 3, 16, 16, generator=torch.Generator().manual_seed(1)):
        inputs = [runner.make_text_input("See:"), runner.make_image_input(pixels)]
        text = spoken(stock, [*inputs, runner.make_text_input("What?")], 8)
        assert text == tokenizer.decode(greedy(model, prompt, 8, pixel_values=pixels))
        texts.add(text)
        stock.reset()
    assert len(texts) == 2
    words = prompt[:, :4]
    assert list(recipes.generate(multientry.load(path), words, 5)) == greedy(model, words, 5)


def test_exporting_only_the_text_of_such_a_model_says_so():
    with pytest.warns(UserWarning, match=r"also takes image.*recipes\.vision_language"):
        recipes.causal_lm(tiny("llava"), 8)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {}, "takes no pictures"),
        ("llava", {"max_length": 7}, "max_length=8 or more"),
        ("llava", {"example": torch.zeros(3, 16, 16)}, r"shape \(1, channels"),
        ("llava", {"example": torch.zeros(1, 3, 5, 5)}, "cannot encode a picture"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(kind, options, message):
    with pytest.raises(multientry.Error, match=message):
        recipes.vision_language(tiny(kind), **{"max_length": 32} | options)


def test_a_model_that_masks_its_pictures_in_its_own_way_is_refused():
    model = tiny("gemma3")
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    with pytest.raises(multientry.Error, match="attention mask of their own"):
        recipes.vision_language(model, 32)
