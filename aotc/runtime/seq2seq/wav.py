"""Reads a WAV file as one channel at a given rate. The standard library reads only integer samples."""

import os
import struct
from pathlib import Path

import numpy as np

from aotc.bundle.errors import InputMismatch

MAX_BYTES = 1 << 30
MAX_SECONDS = 4 * 3600
_HIGHEST_RATE = 1 << 20
_PCM, _FLOAT, _A_LAW, _MU_LAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_CONVERT = "convert it with: ffmpeg -i FILE -ar 16000 out.wav"


def read_wav(path: str | os.PathLike[str], rate: int) -> np.ndarray:
    """The sound in a WAV file, as float32 from -1 to 1, in one channel of `rate` samples a second."""
    try:
        with Path(path).expanduser().open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            data = b"" if too_large else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputMismatch(f"cannot read {path}: {error.strerror}", "pass a WAV file") from None
    if too_large or len(data) > MAX_BYTES:
        raise InputMismatch(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB", "split it")
    chunks = _chunks(memoryview(data))
    if len(chunks.get(b"fmt ", b"")) < 16 or b"data" not in chunks:
        raise InputMismatch(f"{path} is not a WAV file", _CONVERT)
    form = chunks[b"fmt "]
    encoding, channels, own_rate, _, frame, _ = struct.unpack_from("<HHIIHH", form)
    if encoding == _EXTENSIBLE and len(form) >= 26:
        (encoding,) = struct.unpack_from("<H", form, 24)
    if not (channels and frame and 0 < own_rate <= _HIGHEST_RATE) or frame % channels:
        raise InputMismatch(f"{path} has a damaged header", _CONVERT)
    frames = len(chunks[b"data"]) // frame
    if not frames:
        raise InputMismatch(f"{path} holds no sound", "record it again")
    if frames > MAX_SECONDS * own_rate:
        raise InputMismatch(f"{path} is longer than the limit of {MAX_SECONDS // 3600} hours", "split it")
    samples = _decode(chunks[b"data"][: frames * frame], encoding, frame // channels)
    if samples is None:
        raise InputMismatch(
            f"{path} is compressed (WAV format {encoding}), which aotc does not read", _CONVERT
        )
    return _resample(np.nan_to_num(samples).reshape(frames, channels).mean(1), own_rate, rate)


def _chunks(data: memoryview) -> dict[bytes, memoryview]:
    chunks: dict[bytes, memoryview] = {}
    start = 12 if data[:4] in (b"RIFF", b"RF64") and data[8:12] == b"WAVE" else len(data)
    while start + 8 <= len(data) and not chunks.keys() >= {b"fmt ", b"data"}:
        name, size = struct.unpack_from("<4sI", data, start)
        if not any(name):
            break
        # A recorder that writes to a pipe, or is cut off, never goes back to fill in the size.
        size = size or (len(data) if name == b"data" else 0)
        chunks.setdefault(name, data[start + 8 : start + 8 + size])
        start += 8 + size + size % 2
    return chunks


def _decode(data: memoryview, encoding: int, width: int) -> np.ndarray | None:
    raw = np.frombuffer(data, np.uint8)
    if encoding == _FLOAT and width in (4, 8):
        return np.frombuffer(data, f"<f{width}").astype(np.float32)
    if encoding == _PCM and width == 1:
        return (raw.astype(np.float32) - 128) / 128
    if encoding == _PCM and width <= 4:
        wide = np.zeros((len(raw) // width, 4), np.uint8)
        wide[:, 4 - width :] = raw.reshape(-1, width)
        return wide.view("<i4")[:, 0].astype(np.float32) / 2**31
    if encoding in (_A_LAW, _MU_LAW) and width == 1:
        return _telephone_levels(encoding)[raw]
    return None


def _telephone_levels(encoding: int) -> np.ndarray:
    """What each byte stands for in G.711: a sign, three bits of exponent and four of mantissa."""
    code = np.arange(256) ^ (0xFF if encoding == _MU_LAW else 0xD5)
    exponent, mantissa = (code >> 4) & 7, code & 15
    if encoding == _MU_LAW:
        level = (((mantissa << 3) + 132) << exponent) - 132
    else:
        level = np.where(exponent, ((mantissa << 4) + 264) << exponent >> 1, (mantissa << 4) + 8)
    return (np.where(code & 128, -level, level) / 2**15).astype(np.float32)


def _resample(samples: np.ndarray, old: int, new: int) -> np.ndarray:
    if old == new:
        return samples
    # Padded to whole seconds, the rates' ratio is exact and the transform's length has small factors.
    seconds = -(-len(samples) // old)
    spectrum = np.fft.rfft(samples, seconds * old)
    resampled = np.fft.irfft(spectrum, seconds * new) * (new / old)
    return resampled[: max(1, len(samples) * new // old)].astype(np.float32)
