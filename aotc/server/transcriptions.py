"""`/v1/audio/transcriptions`."""

import math
import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Any

from starlette.responses import PlainTextResponse

from aotc.errors import InputMismatch
from aotc.server import limits
from aotc.server.endpoints import Answer, event, json_response
from aotc.server.fields import Fields
from aotc.server.refusals import Refusal, check_limit
from aotc.server.visits import Visit
from aotc.server.worker import Worker

_UNSTATED_FRAMES = 1 << 62  # libsndfile gives more than this for a file that does not state its length


async def transcriptions(model: Any, name: str, worker: Worker, fields: Fields, visit: Visit) -> Answer:
    """The text of a recording."""
    sound = fields.need("file", bytes)
    form = fields.choice("response_format", "json", "text")
    streams = fields.choice("stream", "false", "true", "False", "True").lower() == "true"
    options = _read_options(fields, generates=hasattr(model, "generate"))
    fields.finish(ignored=("user",), off={"prompt": "", "chunking_strategy": "auto"})
    worker.admit(visit)
    parts = await worker.run(lambda: _start(model, sound, options))

    async def texts() -> AsyncGenerator[str, None]:
        while (part := await worker.run(lambda: next(parts, None))) is not None:
            yield part

    if streams:
        return _events(texts())
    text = "".join([part async for part in texts()])
    return PlainTextResponse(text) if form == "text" else json_response({"text": text})


def _read_options(fields: Fields, generates: bool) -> dict[str, object]:
    language, given = fields.take("language", str), fields.take("temperature", str)
    try:
        temperature = float(given or 0)
    except ValueError:
        temperature = math.nan
    if not 0 <= temperature < math.inf:
        raise fields.refusal("temperature", "must be a number from 0 up")
    if temperature and not generates:
        raise fields.refusal("temperature", "must be 0, since this model does not sample")
    # A model that gives letters has one language, so a client's word for it changes nothing.
    return {"language": language or None, "temperature": temperature or None} if generates else {}


def _start(model: Any, sound: bytes, options: Mapping[str, object]) -> Iterator[str]:
    """Reads the recording, from a file that exists only in memory, and gives the parts of its text."""
    import soundfile

    with open(os.memfd_create("sound"), "wb") as file:
        file.write(sound)
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        try:
            stated = soundfile.info(path)
        except soundfile.LibsndfileError:
            raise Refusal("file is not sound in the format WAV, FLAC, MP3 or Ogg", "file") from None
        if stated.frames < _UNSTATED_FRAMES:
            check_limit(math.ceil(stated.duration), limits.AUDIO_SECONDS, "seconds of sound", "file")
        try:
            if hasattr(model, "generate"):
                return model.text_stream(model.transcribe(path, ids=True, **options))
            return iter([model.transcribe(path)])
        except InputMismatch as error:
            raise Refusal(error.message.replace(path, "file"), "file") from None


async def _events(texts: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    whole = ""
    async for part in texts:
        whole += part
        yield event({"type": "transcript.text.delta", "delta": part})
    yield event({"type": "transcript.text.done", "text": whole}) + "data: [DONE]\n\n"
