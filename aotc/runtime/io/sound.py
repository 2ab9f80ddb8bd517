"""Reads a sound file as one channel at a given rate. Import it only when sound is asked for."""

import os
import shlex
from pathlib import Path

import numpy as np
import soundfile
import soxr

from aotc.errors import InputMismatch

MAX_HOURS = 4
_LOWEST_RATE = 1000  # bounds what one block grows to when it is resampled
_SAMPLES_AT_ONCE = 1 << 20


class _ForwardFile(soundfile.SoundFile):
    """A file that is read from start to end.

    soundfile otherwise seeks after each read, which damages an MP3's next frame and fails in a FLAC file that
    does not state its length.
    """

    def seekable(self) -> bool:
        return False


def read_sound(path: str | os.PathLike[str], rate: int) -> np.ndarray:
    """The sound in a file, as float32 from -1 to 1, in one channel of `rate` samples a second."""
    if not isinstance(path, str | os.PathLike):
        raise InputMismatch(
            f"the recording is a {type(path).__name__}, not a file's path",
            "pass a path, or give generate the input_features that the model's processor makes",
        )
    file = Path(os.path.expanduser(path))
    convert = f"convert it with: ffmpeg -i {shlex.quote(str(file.absolute()))} converted.flac"
    try:
        # libsndfile says only "System error" of a file that it cannot open. It closes the descriptor.
        with file.open("rb") as opened, _ForwardFile(os.dup(opened.fileno())) as sound:
            if sound.samplerate < _LOWEST_RATE:
                raise InputMismatch(
                    f"{path} states a rate of {sound.samplerate} Hz, too low for speech", "record it again"
                )
            samples = _resampled(sound, rate, file)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputMismatch(f"cannot read {path}: {cause}", "pass a WAV, FLAC, MP3 or Ogg file") from None
    except soundfile.LibsndfileError as error:
        raise InputMismatch(f"cannot read {path} as sound: {error.error_string}", convert) from None
    if not len(samples):
        raise InputMismatch(f"{path} holds no sound, or its header says so", f"record it again, or {convert}")
    return samples


def _resampled(sound: soundfile.SoundFile, rate: int, file: Path) -> np.ndarray:
    """Reads a block at a time, since a header may state any length and many channels take much memory."""
    resampler = soxr.ResampleStream(sound.samplerate, rate, num_channels=1)
    blocks: list[np.ndarray] = []
    frames = 0
    while len(block := sound.read(_SAMPLES_AT_ONCE // sound.channels, "float32", always_2d=True)):
        frames += len(block)
        if frames > MAX_HOURS * 3600 * sound.samplerate:
            raise InputMismatch(f"{file} is longer than the limit of {MAX_HOURS} hours", "split it")
        if not np.isfinite(block).all():
            raise InputMismatch(f"{file} holds samples that are NaN or infinite", "export it again")
        blocks.append(resampler.resample_chunk(block.mean(1)))
    return np.concatenate([*blocks, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])
