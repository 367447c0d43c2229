"""From a recording to text: the methods for samples, the ASR runner's calls, and `transcribe`."""

import json
import re
import wave

import av
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from commands import command, refusal
from executorch.extension.pybindings import portable_lib
from tiny_models import letter_tokenizer, tiny

import multientry
from multientry import recipes
from multientry.recipes.transcription import windows
from multientry.recipes.transcription.recordings import samples_of
from multientry.recipes.transcription.subtitles import FORMATS, Segment

RATE, WINDOW = 16_000, 16_000
LETTERS = [chr(n) for n in range(32, 102)]
SPECIAL = (
    "endoftext startoftranscript en fr de translate transcribe startofprev nospeech notimestamps"
)
END, START, EN, FR, DE, TRANSLATE, TRANSCRIBE, BEFORE, NO_SPEECH, NO_TIMES = range(70, 80)
EXTRACTOR = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)


def whisper():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    model = tiny("whisper", vocab_size=131, tie_word_embeddings=False, init_std=0.5, **sizes)
    model.generation_config = transformers.GenerationConfig(
        **{"decoder_start_token_id": START, "eos_token_id": END, "pad_token_id": END},
        **{"no_timestamps_token_id": NO_TIMES, "prev_sot_token_id": BEFORE, "max_length": 32},
        is_multilingual=True,
        lang_to_id={"<|en|>": EN, "<|fr|>": FR, "<|de|>": DE},
        task_to_id={"transcribe": TRANSCRIBE, "translate": TRANSLATE},
        forced_decoder_ids=[[1, None], [2, TRANSCRIBE]],
        suppress_tokens=[*range(20), *range(START, NO_TIMES)],
        begin_suppress_tokens=list(range(55)),
        max_initial_timestamp_index=5,
        logprob_threshold=-0.7,
    )
    return model


def tokenizer():
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(LETTERS)}, []))
    plain.decoder = tokenizers.decoders.Fuse()
    plain.add_special_tokens([f"<|{name}|>" for name in SPECIAL.split()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=plain)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("speech"), whisper()
    for part in (model, tokenizer(), EXTRACTOR):
        part.save_pretrained(folder)
    done = command("export", folder, "-o", folder / "my speech.pte", "--chunk", 4)
    assert done.code == 0, done
    return model, folder / "my speech.pte", done.out


def sound(length, seed=0):
    """Tones and noise, with a loudness that changes by far more than the features can hold."""
    random, time = np.random.default_rng(seed), np.arange(length) / RATE
    tones = sum(np.sin(random.uniform(300, 9000) * time * (1 + np.sin(time))) for _ in range(3))
    loudness = 10 ** (-3 * np.sin(time * random.uniform(1, 3) + seed) ** 2)
    return (0.2 * loudness * (tones + 0.1 * random.normal(size=length))).astype("float32")


def features(samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > WINDOW else {}
    return EXTRACTOR(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features


def expected_segments(model, samples, **options):
    options = {"logprob_threshold": -0.7, "no_speech_threshold": 0.8} | options
    result = model.generate(
        features(samples), return_timestamps=True, return_segments=True, temperature=0.0, **options
    )
    segments = [
        Segment(
            round(float(each["start"]), 3),
            round(float(each["end"]), 3),
            "".join(LETTERS[token] for token in each["tokens"] if token < END),
        )
        for each in result["segments"][0]
    ]
    return [segment for segment in segments if segment.text.strip()]


def test_the_command_says_what_runs_the_file(exported):
    _, path, said = exported
    assert "logits equal eager" in said and "does not apply" not in said
    assert f"multientry transcribe '{path}' AUDIO" in said and "ASR runner" in said
    assert "not a language model" in refusal("chat", path)


@pytest.mark.parametrize("length", [1, 5000, WINDOW])
@torch.no_grad()
def test_samples_give_the_logits_of_the_feature_extractors_features(exported, length):
    model, path, _ = exported
    session, samples, start = multientry.load(path), sound(length), torch.tensor([[START]])
    session.encode_samples(torch.from_numpy(samples)[None])
    expected = model(features(samples), decoder_input_ids=start).logits[:, -1]
    torch.testing.assert_close(session.step(start), expected, rtol=1e-3, atol=1e-3)


def plain_tokens(model, x, **options):
    silence = {"no_speech_threshold": None, "logprob_threshold": None}
    config = transformers.GenerationConfig(**model.generation_config.to_dict() | silence)
    model = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())
    model.generation_config = config
    # Otherwise transformers starts another window at each timestamp of this random model.
    options["force_unique_generate_call"] = True
    result = model.generate(x, max_new_tokens=8, return_dict_in_generate=True, **options)
    return result.sequences[0].tolist()


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("before", [[], [BEFORE, 30, 31, 32]])
def test_the_opening_follows_the_start_token_wherever_that_is(exported, before, num_beams):
    model, path, _ = exported
    session, x = multientry.load(path), features(sound(9000))
    session.encode(x)
    # transformers detects the language with no prompt, and `generate` after what it was given.
    ours = [*before, START, *recipes.generate(session, [*before, START], 11, num_beams=num_beams)]
    language = {EN: "en", FR: "fr", DE: "de"}[ours[len(before) + 1]]
    options = {"prompt_ids": torch.tensor(before), "language": language} if before else {}
    assert ours == plain_tokens(model, x, num_beams=num_beams, **options)


def test_the_asr_runners_calls_give_the_text_of_transformers(exported):
    """A default Module has arenas for each method, and nothing calls reset_state."""
    model, path, _ = exported
    module = portable_lib._load_for_executorch(str(path))
    assert module.run_method("get_eos_ids", []) == [END]
    for seed in range(3):
        x = features(sound(WINDOW, seed))
        expected = plain_tokens(model, x)
        (encoded,), tokens = module.run_method("encoder", [x]), [START]
        for position in range(len(expected) - 1):
            inputs = [torch.tensor([tokens[-1:]]), encoded, torch.tensor([position])]
            (logits,) = module.run_method("text_decoder", inputs)
            tokens.append(int(logits.argmax()))
        assert tokens == expected


@pytest.mark.parametrize("length", [700, WINDOW, WINDOW + 170, 5 * WINDOW + 33])
def test_a_recording_of_any_length_gives_the_segments_of_transformers(exported, length):
    model, path, _ = exported
    found = [sound(length, seed) for seed in range(4)]
    found = [(list(recipes.transcribe(path, x)), expected_segments(model, x)) for x in found]
    assert all(ours == expected for ours, expected in found) and any(ours for ours, _ in found)


def test_windows_of_silence_are_skipped_at_the_thresholds_of_transformers(exported, monkeypatch):
    monkeypatch.setitem(windows._SILENCE, "no_speech_threshold", 0.004)
    model, path, _ = exported
    samples = sound(12 * WINDOW)
    expected = expected_segments(model, samples, no_speech_threshold=0.004)
    assert [] != expected != expected_segments(model, samples)
    assert list(recipes.transcribe(str(path), torch.from_numpy(samples))) == expected


def write_wav(path, samples, rate=RATE):
    samples = samples.reshape(len(samples), -1)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())
    return path


def test_the_command_takes_a_language_a_task_and_a_prompt(exported, tmp_path):
    model, path, _ = exported
    audio = write_wav(tmp_path / "été 1.wav", sound(4 * WINDOW))
    samples = samples_of(audio, RATE).numpy()
    prompt = torch.tensor([BEFORE, *map(LETTERS.index, " ABC")])
    options = ["--language", "French", "--translate", "--prompt", "ABC"]
    expected = expected_segments(model, samples, language="fr", task="translate", prompt_ids=prompt)
    assert [] != expected != expected_segments(model, samples)
    printed = json.loads(command("transcribe", path, audio, *options, "--format", "json").out)
    assert [Segment(**each) for each in printed["segments"]] == expected
    lines = command("transcribe", path, audio, *options).out.splitlines()
    assert lines == [segment.text.strip() for segment in expected]


def test_subtitles_keep_text_as_text():
    segments = [Segment(0.5, 3723.04, " a <b> --> c\n\n\x1b[2Jd & e")]
    assert "\n".join(FORMATS["srt"](segments)) == (
        "1\n00:00:00,500 --> 01:02:03,040\na <b> → c [2Jd & e\n"
    )
    assert "\n".join(FORMATS["vtt"](segments)) == (
        "WEBVTT\n\n00:00:00.500 --> 01:02:03.040\na &lt;b&gt; --&gt; c [2Jd &amp; e\n"
    )


def tone(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)


def encoded(path, codec, rate):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        stream.bit_rate = 192_000
        frame = av.AudioFrame.from_ndarray(tone(rate)[None].astype("float32"), "flt", "mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2), (48_000, 6), (96_000, 12)])
def test_any_rate_and_channels_give_the_mean_at_the_models_rate(rate, channels, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else 1
    samples = samples_of(write_wav(tmp_path / "a.wav", tone(rate)[:, None] * gains, rate), RATE)
    np.testing.assert_allclose(samples[99:-99], tone(RATE)[99:-99], atol=2e-3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.flac", "flac"), ("a.mp3", "mp3"), ("a.ogg", "libopus"), ("a.m4a", "aac")],
)
def test_the_usual_formats_are_read(name, codec, tmp_path):
    samples = samples_of(encoded(tmp_path / name, codec, 48_000), RATE)
    np.testing.assert_allclose(samples[2000:30_000], tone(RATE)[2000:30_000], atol=0.08)


def test_a_bad_recording_or_option_is_named(exported, tmp_path):
    path, audio = exported[1], write_wav(tmp_path / "a.wav", tone(RATE))
    flac = encoded(tmp_path / "a.flac", "flac", RATE).read_bytes()
    for name, data in {
        "empty.wav": b"",
        "text.mp3": b"This is no sound." * 99,
        "cut.wav": audio.read_bytes()[:9000],
        "cut.flac": flac[: len(flac) * 2 // 3],
        "list.wav": b"ffconcat version 1.0\nfile a.wav\n",
    }.items():
        (tmp_path / name).write_bytes(data)
        assert f"{name} is damaged" in refusal("transcribe", path, tmp_path / name)
    assert "absent.wav" in refusal("transcribe", path, tmp_path / "absent.wav")
    assert "de, en, fr" in refusal("transcribe", path, audio, "--language", "xx")
    assert "Shorten it" in refusal("transcribe", path, audio, "--prompt", "A" * 20)
    assert "<|fr|>" in refusal("transcribe", path, audio, "--prompt", "<|fr|>")
    with pytest.raises(multientry.Error, match="not finite"):
        recipes.transcribe(path, np.array([0, np.nan]))


def test_an_extractor_that_the_file_cannot_follow_is_named():
    other = transformers.WhisperFeatureExtractor(feature_size=8, padding_value=0.5)
    with pytest.warns(UserWarning, match="cannot compute what WhisperFeatureExtractor does"):
        builder = recipes.encoder_decoder(whisper(), 8, feature_extractor=other)
    assert "encode_samples" not in [entry.name for entry in builder._declarations.entry_points]


def test_a_model_of_samples_transcribes_a_window_at_a_time(tmp_path):
    model, path = tiny("moonshine"), tmp_path / "a.pte"
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    options = {"max_input_length": 4000, "feature_extractor": extractor}
    recipes.encoder_decoder(model, 8, chunk=1, **options).export().save(path)
    letter_tokenizer().backend_tokenizer.save(str(tmp_path / "a.tokenizer.json"))
    samples = torch.from_numpy(sound(6000))
    expected = model.generate(samples.view(2, 3000), max_length=8)
    texts = [re.sub("^ ", "", segment.text) for segment in recipes.transcribe(path, samples)]
    assert texts == letter_tokenizer().batch_decode(expected, skip_special_tokens=True)
