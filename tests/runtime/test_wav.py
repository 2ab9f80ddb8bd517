import struct

import numpy as np
import pytest

from aotc import InputMismatch
from aotc.runtime.seq2seq.wav import read_wav

RATE = 16000


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def wav(data, encoding=1, width=2, rate=RATE, channels=1, size=None, extensible=False):
    frame = width * channels
    form = struct.pack(
        "<HHIIHH", 0xFFFE if extensible else encoding, channels, rate, rate * frame, frame, 8 * width
    )
    form += struct.pack("<HHIH14x", 22, 8 * width, 0, encoding) if extensible else b""
    chunks = b"fmt " + struct.pack("<I", len(form)) + form + b"LIST\3\0\0\0abc\0"
    chunks += b"data" + struct.pack("<I", len(data) if size is None else size) + data
    return b"RIFF" + struct.pack("<I", 4 + len(chunks)) + b"WAVE" + chunks


def pcm(samples, width):
    return (samples * 2**31).astype("<i4").view(np.uint8).reshape(-1, 4)[:, 4 - width :].tobytes()


FILES = {
    "16 bits": wav(pcm(tone(RATE), 2)),
    "8 bits": wav((tone(RATE) * 128 + 128.5).astype(np.uint8).tobytes(), width=1),
    "24 bits, extensible, 48 kHz": wav(pcm(tone(48000), 3), width=3, rate=48000, extensible=True),
    "stereo at 44.1 kHz": wav(pcm(np.outer(tone(44100), [1.5, 0.5]).ravel(), 2), rate=44100, channels=2),
    "floats at 8 kHz": wav(tone(8000).astype("<f4").tobytes(), encoding=3, width=4, rate=8000),
    "from a pipe": wav(pcm(tone(RATE), 2), size=0xFFFFFFFF),
    "cut off": wav(pcm(tone(RATE), 2) + b"\1", size=0),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_recorders_save_it_gives_the_same_sound(name, tmp_path):
    (tmp_path / "a.wav").write_bytes(FILES[name])
    samples = read_wav(tmp_path / "a.wav", RATE)
    assert (samples.dtype, len(samples)) == (np.float32, RATE // 2)
    np.testing.assert_allclose(samples[100:-100], tone(RATE)[100:-100], atol=0.005)


@pytest.mark.parametrize(
    ("encoding", "levels"),
    [(7, {0xFF: 0, 0x80: 32124, 0x00: -32124, 0xFE: 8}), (6, {0xD5: 8, 0x55: -8, 0xAA: 32256, 0xC5: 264})],
)
def test_telephone_encodings_follow_g711(encoding, levels, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(bytes(levels), encoding, width=1))
    assert (read_wav(tmp_path / "a.wav", RATE) * 2**15).tolist() == list(levels.values())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"ID3\4" + bytes(60), "not a WAV file"),
        (b"", "not a WAV file"),
        (wav(b""), "no sound"),
        (wav(bytes(8), encoding=0x55), "compressed"),
        (wav(bytes(8), channels=0), "damaged header"),
        (wav(bytes(40000), rate=1), "limit of 4 hours"),
    ],
)
def test_other_files_are_refused_with_the_cause(data, cause, tmp_path):
    (tmp_path / "a.wav").write_bytes(data)
    with pytest.raises(InputMismatch, match=cause):
        read_wav(tmp_path / "a.wav", RATE)
