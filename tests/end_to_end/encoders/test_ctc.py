"""CTC speech models, against transformers' model and its speech-recognition pipeline."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
import transformers

import aotc
from aotc.cache.location import open_store
from aotc.cache.manifest import read_program
from aotc.compiler.check.sizes import example_sizes, free_symbols, trial_sizes
from aotc.ir.expr import evaluate, symbols
from tests.support.bundles import aotc_command
from tests.support.encoders import CTC, assert_same_outputs, save_ctc_processor, save_tiny

pytestmark = pytest.mark.filterwarnings("error::aotc.FallbackWarning")


@pytest.fixture(scope="module", params=CTC)
def speech(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    eager, processor = save_tiny(folder, request.param, noise=0.3), save_ctc_processor(folder)
    aotc.build(folder, level=0, cache_dir=folder / "cache")
    pipeline = transformers.pipeline(
        "automatic-speech-recognition",
        eager,
        tokenizer=processor.tokenizer,
        feature_extractor=processor.feature_extractor,
        device="cpu",
    )
    flags = ("--model", folder, "--cache-dir", folder / "cache")
    model = aotc.load(folder, cache_dir=folder / "cache")
    return SimpleNamespace(model=model, eager=eager, pipeline=pipeline, flags=flags)


def record(folder, length):
    samples = np.random.default_rng(length).uniform(-0.5, 0.5, length).astype(np.float32)
    soundfile.write(folder / f"{length}.wav", samples, 16000, subtype="FLOAT")
    return folder / f"{length}.wav", samples


def test_logits_equal_transformers_at_every_batch_size_and_length(speech):
    torch.manual_seed(0)
    for shape in [(1, speech.model.min_length), (3, 5001), (1, 40000)]:
        values = torch.randn(shape)
        assert_same_outputs(speech.model, speech.eager, {"input_values": values})
    mask = torch.ones(shape, dtype=torch.int32)
    assert_same_outputs(speech.model, speech.eager, {"input_values": values, "attention_mask": mask})


def test_each_piece_is_compiled_and_checked_at_sizes_that_give_frames(speech):
    program = read_program(open_store(speech.flags[-1]), speech.model.manifest, 0, "forward")
    assert len(program.pieces) > 1
    for piece in program.pieces.values():
        names = free_symbols(piece.inputs, {})
        dims = [size for tensor in piece.inputs.values() for size in tensor.shape if symbols(size)]
        for sizes in [*example_sizes(names, piece.least), *trial_sizes(names, (), piece.least)]:
            assert max(sizes.values()) >= speech.model.min_length
            assert all(evaluate(size, sizes) > 0 for size in dims)
        # Inductor reads each symbol from the first size that has it.
        assert [next(size for size in dims if name in symbols(size)) for name in names] == names


@pytest.mark.parametrize("seconds", [0, 1, 1.3])
def test_each_recording_of_a_list_has_the_text_of_the_pipeline(speech, tmp_path, seconds):
    paths, sounds = zip(*[record(tmp_path, length) for length in (1600, 16000, 16001, 50123)], strict=True)
    expected = [speech.pipeline(sound, chunk_length_s=seconds)["text"] for sound in sounds]
    assert len(set(expected)) == len(expected)
    assert speech.model.transcribe(paths, chunk_length_s=seconds) == expected


def test_the_commands_transcribe_in_chunks_and_verify(speech, tmp_path):
    path, sound = record(tmp_path, 16000 * 33)
    result = aotc_command("run", *speech.flags, "--audio", path, "--json")
    assert json.loads(result.stdout) == speech.pipeline(sound, chunk_length_s=30)
    assert "needs --audio" in aotc_command("run", *speech.flags, "--prompt", "a").stderr
    result = aotc_command("verify", "--against-eager", *speech.flags)
    assert result.exit_code == 0, result.output


def test_bad_input_is_an_error_that_names_the_cause(speech, tmp_path):
    model = speech.model
    for call, cause in [
        (lambda: model.transcribe(record(tmp_path, 160)[0]), "lasts 0.01 s, and the model needs 0.1 s"),
        (lambda: model.transcribe(tmp_path / "missing.wav"), "cannot read"),
        (lambda: model.transcribe(np.zeros(2000)), "not a file's path"),
        (lambda: model.transcribe("a.wav", chunk_length_s=-1), "chunk_length_s"),
        (lambda: model(torch.zeros(1, 10)), "a length of 10, and the model needs 1600"),
        (lambda: model(torch.zeros(1, 2000), torch.arange(2000)[None] < 1800), "cannot honour padding"),
    ]:
        with pytest.raises(aotc.Error, match=cause):
            call()
