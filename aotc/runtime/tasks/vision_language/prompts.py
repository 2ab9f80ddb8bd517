"""Says where a prompt's images are: in a call's arguments, in its messages and among its tokens."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from aotc.errors import InputMismatch
from aotc.layers.layout import TwoWayRun
from aotc.runtime.tasks.decoder.media import names_in
from aotc.vision.architecture import Picture, TwoWay

# What transformers' processors and chat templates call the other media, as a word within a name.
_OTHER_MEDIA = {"video": "video", "audio": "audio", "input_features": "audio"}


def refuse_other_media(names: Iterable[object]) -> None:
    """Refuses an argument, or a field or a part of a message, that carries a video or sound."""
    for name in names:
        for word, medium in _OTHER_MEDIA.items():
            if word in str(name):
                raise InputMismatch(
                    f"{name!r:.80} is given, but aotc does not serve {medium}", "pass only text and images"
                )


def two_way_runs_at(indices: np.ndarray, two_way: TwoWay) -> list[TwoWayRun]:
    """The unbroken runs among the `indices` of a prompt's image tokens, if they attend both ways."""
    if two_way is TwoWay.NO_LAYER or not len(indices):
        return []
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [TwoWayRun(int(run[0]), int(run[-1]) + 1, two_way is TwoWay.WINDOWED_LAYERS) for run in runs]


def with_images(text: str, count: int) -> list[Mapping[str, object]]:
    """A chat in which the user shows `count` images and then says `text`."""
    images = [{"type": "image"} for _ in range(count)]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]


def in_parts(messages: Sequence[Mapping[str, object]]) -> list[Mapping[str, object]]:
    """`messages` with plain text as a list of one part, the one form that every template reads."""
    refuse_other_media(names_in(messages))
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), str)
        else message
        for message in messages
    ]


def expand(ids: np.ndarray, image_token: int, placeholders: Sequence[Sequence[int]]) -> np.ndarray:
    """`ids` with each image token replaced by the next of `placeholders`."""
    marks = np.flatnonzero(ids == image_token)
    if len(marks) != len(placeholders):
        raise InputMismatch(
            f"a prompt marks the places of {len(marks)} images, but is given {len(placeholders)}",
            'give each image one {"type": "image"} part in the messages, or one image token in the text',
        )
    first, *rest = np.split(ids, marks)
    joined = [
        part for new, after in zip(placeholders, rest, strict=True) for part in (np.array(new), after[1:])
    ]
    return np.concatenate([first, *joined])


def pictures_by_prompt(pictures: Sequence[Picture], counts: Sequence[int]) -> list[Sequence[Picture]]:
    """The pictures of each prompt, given how many image tokens each has."""
    ends = np.cumsum([0, *[len(picture.groups) for picture in pictures]]).tolist()
    wanted = np.cumsum([0, *counts]).tolist()
    if wanted[-1] != ends[-1] or not set(wanted) <= set(ends):
        raise InputMismatch(
            f"the prompts have {list(counts)} image tokens, and the images call for {ends[-1]} in all",
            "pass the input_ids and pixel_values of one call of the processor, with no truncation",
        )
    bounds = np.searchsorted(ends, wanted)
    return [pictures[bounds[index] : bounds[index + 1]] for index in range(len(counts))]


def images_by_prompt(images: object, prompts: int) -> list[Sequence[object]]:
    """The images of each prompt. One prompt takes an image or a list; several take a list of those."""
    listed = images if isinstance(images, list | tuple) else [images]
    if prompts == 1 and not any(isinstance(item, list | tuple) for item in listed):
        return [listed]
    if len(listed) != prompts:
        raise InputMismatch(
            f"there are {prompts} prompts, but images has {len(listed)} items",
            "pass a list of images for each prompt, empty if it has none",
        )
    return [item if isinstance(item, list | tuple) else [item] for item in listed]
