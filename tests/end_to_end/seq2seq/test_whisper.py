"""Transcripts of a tiny random Whisper, token for token with transformers. Its window is one second."""

import asyncio
import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import torch
import transformers
from safetensors.torch import load_file

import aotc
from aotc.runtime.tasks.seq2seq.timestamps import Timestamps
from tests.support.bundles import aotc_command
from tests.support.encoders import save_tiny, save_tokenizer

RATE, WINDOW = 16000, 20
END, START, FIRST_TIME = 80, 81, 90
TOKENS = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": START}
PUBLISHED = TOKENS | {
    "lang_to_id": {"<|en|>": 82, "<|de|>": 83},
    "task_to_id": {"translate": 84, "transcribe": 85},
    "forced_decoder_ids": [[1, None], [2, 85]],
    "is_multilingual": True,
    "prev_sot_token_id": 87,
    "no_timestamps_token_id": FIRST_TIME - 1,
    "max_initial_timestamp_index": 3,
    "suppress_tokens": [0, 1, 2, *range(START, 89)],
    "begin_suppress_tokens": [3, END],
    "return_timestamps": False,
    "max_length": 40,
}
EXTRACTOR = transformers.WhisperFeatureExtractor(8, sampling_rate=RATE, hop_length=800, chunk_length=1)


class Pair(NamedTuple):
    model: object
    eager: object
    folder: object


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("whisper")
    eager = save_tiny(root / "model", "WhisperForConditionalGeneration", noise=0.05, init_std=0.3, **TOKENS)
    with torch.no_grad():
        # Otherwise hardly any window would end before its last token.
        eager.proj_out.weight[END] = eager.proj_out.weight[[3, 36, 44, 77]].sum(0) * 0.35
    eager.save_pretrained(root / "model")
    save_tokenizer(root / "model")
    EXTRACTOR.save_pretrained(root / "model")
    aotc.build(root / "model", level=0, cache_dir=root / "cache")
    return root


@pytest.fixture
def load(built, tmp_path):
    """Loads the model on both sides, with these changes to a generation config like OpenAI's."""

    def load(**changes):
        folder = shutil.copytree(built / "model", tmp_path / "model", dirs_exist_ok=True)
        settings = {name: value for name, value in (PUBLISHED | changes).items() if value is not None}
        (folder / "generation_config.json").write_text(json.dumps(settings))
        eager = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
        return Pair(aotc.load(folder, cache_dir=built / "cache"), eager, folder)

    return load


def features(seed, frames):
    return torch.randn(1, 8, frames, generator=torch.Generator().manual_seed(seed))


def assert_same(pair, **options):
    """Compares long recordings, and returns their tokens."""
    answers = []
    for seed, frames in enumerate([WINDOW + 1, 75]):
        sound = features(seed, frames)
        answers.append(pair.eager.generate(sound, return_timestamps=True, **options)[0].tolist())
        assert pair.model.generate(sound[0], **options) == answers[-1]
    return answers


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"max_initial_timestamp_index": None, "max_length": 6},
        {"language": "german", "task": "translate", "max_new_tokens": 7},
        {"lang_to_id": None, "task_to_id": None, "forced_decoder_ids": [[1, FIRST_TIME - 1]]},
        {"condition_on_prev_tokens": True},
        {"condition_on_prev_tokens": True, "prev_sot_token_id": None, "num_beams": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "do_sample": True, "temperature": 5.0},
    ],
    ids=lambda changes: ",".join(changes),
)
def test_a_long_recording_follows_the_generation_config(load, changes):
    assert_same(load(**changes))


def test_options_override_the_generation_config(load):
    pair = load()
    plain = assert_same(pair)
    assert list(pair.model.stream(features(0, WINDOW + 1))) == plain[0]

    async def read():
        return [token async for token in pair.model.astream(features(0, WINDOW + 1))]

    assert asyncio.run(read()) == plain[0]
    with pytest.raises(aotc.UsageError, match="stop does not apply to a transcription"):
        pair.model.generate(features(0, WINDOW), stop="w5")
    for options in [{"language": "de", "task": "translate"}, {"num_beams": 2}, {"max_new_tokens": 3}]:
        assert assert_same(pair, **options) != plain


def test_a_stream_yields_before_the_next_window_is_heard(load):
    model = load().model
    stream = model.stream(features(1, 75))
    assert next(stream) >= FIRST_TIME
    assert aotc.stats(model)["encoder_runs"] == 1


@pytest.mark.parametrize("beams", [1, 2])
def test_silent_windows_are_skipped(load, beams):
    pair = load()
    thresholds = {"no_speech_threshold": 0.002, "logprob_threshold": -1.35 if beams == 1 else -0.5}
    skipping = assert_same(pair, temperature=0.0, num_beams=beams, **thresholds)
    assert [] != skipping[1] != pair.model.generate(features(1, 75)[0], num_beams=beams)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"condition_on_prev_tokens": True}])
def test_a_batch_of_unequal_recordings_gives_each_its_own_transcript(load, options):
    model, eager, _ = load()
    lengths = torch.tensor([70, 13, 45])
    sound = torch.cat([features(seed, 70) for seed in range(3)])
    mask = torch.arange(70) < lengths[:, None]
    options = options | {"language": "en", "return_timestamps": True}
    alone = [eager.generate(sound[row, None, :, : lengths[row]], **options)[0].tolist() for row in range(3)]
    assert model.generate(input_features=sound, attention_mask=mask, **options) == alone
    with pytest.raises(aotc.InputMismatch, match=r"attention_mask of shape \[3, 70\]"):
        model.generate(input_features=sound)


@pytest.mark.parametrize("options", [{}, {"return_timestamps": True}, {"num_beams": 3}])
def test_a_batch_of_single_windows_gives_transformers_tokens(load, options):
    model, eager, _ = load()
    sound = torch.cat([features(seed, WINDOW) for seed in range(6)])
    expected = [[token for token in row if token != END] for row in eager.generate(sound, **options).tolist()]
    answers = model.generate(sound, **options)
    assert [row[:-1] if row[-1] == END else row for row in answers] == expected


@pytest.mark.parametrize("seconds", [0.4, 3.7])
def test_a_file_is_transcribed_whole_and_its_text_has_no_timestamps(load, built, tmp_path, seconds):
    model, eager, folder = load()
    samples = np.random.default_rng(0).integers(-9000, 9000, int(seconds * RATE), dtype=np.int16)
    soundfile.write(tmp_path / "talk.flac", samples, RATE)
    padding = {"truncation": False, "padding": "longest"} if seconds > 1 else {}
    sound = EXTRACTOR(samples / 2**15, sampling_rate=RATE, return_tensors="pt", **padding).input_features
    expected = eager.generate(sound, return_timestamps=seconds > 1)[0].tolist()
    assert [token for token in model.transcribe(tmp_path / "talk.flac", ids=True) if token != END] == expected
    text = " ".join(f"w{token}" for token in expected if token < FIRST_TIME)
    assert model.transcribe(tmp_path / "talk.flac").removesuffix(f" w{END}") == text
    flags = ("--cache-dir", built / "cache", "--audio", tmp_path / "talk.flac")
    assert aotc_command("run", "--model", folder, *flags).stdout.strip().removesuffix(f" w{END}") == text


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"prompt_ids": [5]}, "prompt_ids"),
        ({}, {"return_token_timestamps": True}, "return_token_timestamps"),
        ({}, {"temperature": (0.0, 0.2)}, "temperature must be a number"),
        ({}, {"return_timestamps": False}, "by its timestamps"),
        ({}, {"no_speech_threshold": 0.6}, "needs logprob_threshold"),
        ({}, {"language": "Klingon"}, "no language 'Klingon'"),
        ({"force_unique_generate_call": True}, {}, "force_unique_generate_call"),
        ({"no_timestamps_token_id": None}, {}, "has no no_timestamps_token_id"),
        ({"lang_to_id": {"<|en|>": 500}}, {}, "lang_to_id must be"),
        ({"forced_decoder_ids": [[1, 82], [3, 85]]}, {}, "forced_decoder_ids must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(load, changes, options, cause):
    with pytest.raises(aotc.Error, match=cause):
        load(**changes).model.generate(features(0, 50), **options)


def test_no_language_is_detected_from_nan(load, built):
    folder = load().folder
    weights = load_file(folder / "model.safetensors")
    weights["model.decoder.layer_norm.bias"][0] = torch.nan
    with pytest.raises(aotc.Error, match="logits hold NaN"):
        aotc.load(folder, cache_dir=built / "cache", weights=weights).stream(features(0, WINDOW))


def test_a_window_whose_segments_take_no_time_is_not_heard_for_ever():
    answer = [FIRST_TIME, FIRST_TIME, 5]
    assert Timestamps(FIRST_TIME, END, None).finished(answer, WINDOW) == ([answer[:2]], WINDOW)
