import io
import os

import numpy as np
import pytest
import soundfile

from aotc import InputMismatch
from aotc.runtime.io import sound
from aotc.runtime.io.sound import read_sound

RATE = 16000


def tone(rate, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(rate) / rate)


def saved(samples, rate=RATE, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format)
    return file.getvalue()


def piped_wav():
    """A writer that cannot seek leaves both sizes at their largest."""
    data = saved(tone(RATE))
    return data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]


def piped_flac():
    """The count of samples is 0, for unknown."""
    data = saved(tone(RATE), format="FLAC")
    return data[:22] + bytes(4) + data[26:]


FILES = {
    "8 bits": saved(tone(RATE), subtype="PCM_U8"),
    "24 bits, extensible, 48 kHz": saved(tone(48000), 48000, "WAVEX", "PCM_24"),
    "stereo at 44.1 kHz": saved(np.outer(tone(44100), [1.5, 0.5]), 44100),
    "with a pitch too high for the new rate": saved(tone(48000) + tone(48000, 12000) / 2, 48000),
    "floats at 8 kHz": saved(tone(8000), 8000, subtype="FLOAT"),
    "A-law": saved(tone(8000), 8000, subtype="ALAW"),
    "µ-law": saved(tone(8000), 8000, subtype="ULAW"),
    "WAV from a pipe": piped_wav(),
    "FLAC": saved(tone(22050), 22050, "FLAC"),
    "FLAC from a pipe": piped_flac(),
    "MP3": saved(tone(44100), 44100, "MP3"),
    "Vorbis": saved(tone(44100), 44100, "OGG"),
    "Opus": saved(tone(48000), 48000, "OGG", "OPUS"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_recorders_save_it_gives_the_same_sound(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sound, "_SAMPLES_AT_ONCE", 5000)
    path = tmp_path / "my café's talk.raw"
    path.write_bytes(FILES[name])
    samples = read_sound(path, RATE)
    assert (samples.dtype, len(samples)) == (np.float32, RATE)
    np.testing.assert_allclose(samples[500:-500], tone(RATE)[500:-500], atol=0.03)


def test_a_file_at_the_models_rate_is_unchanged(tmp_path):
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, RATE, dtype=np.int16)
    (tmp_path / "a.wav").write_bytes(saved(samples))
    np.testing.assert_array_equal(read_sound(tmp_path / "a.wav", RATE), samples / 2**15)


BAD_FILES = {
    "text": (b"not a recording" * 9, "as sound: Format not recognised"),
    "empty": (b"", "as sound: Format not recognised"),
    "only a header": (saved(np.zeros(0)), "holds no sound"),
    "half of a FLAC file": (FILES["FLAC"][: len(FILES["FLAC"]) // 2], "as sound: .*lost sync"),
    "NaN": (saved(np.array([0, np.nan]), subtype="FLOAT"), "NaN or infinite"),
    "1 Hz": (saved(np.zeros(9), 1), "rate of 1 Hz"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_with_the_cause_and_closed(name, tmp_path):
    data, cause = BAD_FILES[name]
    (tmp_path / "a.wav").write_bytes(data)
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(InputMismatch, match=f"a.wav .*{cause}"):
        read_sound(tmp_path / "a.wav", RATE)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_what_is_no_file_is_refused(tmp_path):
    for path, cause in [(tmp_path / "a.wav", "No such file"), (tmp_path, "directory"), (tone(8), "ndarray")]:
        with pytest.raises(InputMismatch, match=cause):
            read_sound(path, RATE)


def test_a_recording_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sound, "MAX_HOURS", 0.5 / 3600)
    (tmp_path / "a.flac").write_bytes(piped_flac())
    with pytest.raises(InputMismatch, match="longer than the limit"):
        read_sound(tmp_path / "a.flac", RATE)
