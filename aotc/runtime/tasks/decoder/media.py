"""Refuses images, video and sound where a bundle takes only text."""

from collections.abc import Iterable, Mapping, Sequence

from aotc.errors import InputMismatch

# What processors, chat templates and `aotc run` call each medium, as a word within a name.
_MEDIA = {"video": "video", "image": "images", "pixel": "images", "audio": "sound", "input_features": "sound"}


def refuse_media(names: Iterable[object], omits_towers: bool) -> None:
    """Refuses the first of these arguments, flags or types of part that carries anything but text."""
    medium = next((medium for name in names for word, medium in _MEDIA.items() if word in str(name)), None)
    if medium and omits_towers:
        raise InputMismatch(
            f"this bundle has no compiled tower for {medium}, so it generates only from text",
            "pass text alone; aotc inspect says why the build left the model's towers out",
        )
    if medium:
        raise InputMismatch(f"this model reads only text, so it cannot take {medium}", "pass text alone")


def names_in(messages: Sequence[object]) -> list[object]:
    """The fields that the messages and their parts set, and the type of each part."""
    fields = [message for message in messages if isinstance(message, Mapping)]
    contents = [message.get("content") for message in fields]
    parts = [part for each in contents if isinstance(each, list | tuple) for part in each]
    parts = [part for part in (*parts, *contents) if isinstance(part, Mapping)]
    names = [name for each in (*fields, *parts) for name, value in each.items() if value is not None]
    return [*names, *(part.get("type") for part in parts)]
