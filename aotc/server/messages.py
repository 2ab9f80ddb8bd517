"""Reads the messages of a chat, and takes their images out."""

from aotc.server import limits
from aotc.server.fields import Fields
from aotc.server.images import image_data
from aotc.server.refusals import check_limit

_ROLES = ("system", "developer", "user", "assistant", "tool")
# What a chat template may read of a message, besides its role and content.
_PASSED: dict[str, type] = {
    "name": str,
    "tool_call_id": str,
    "reasoning": str,
    "reasoning_content": str,
    "thinking": str,
}
# Clients send back whole what they were given, with additions of their own.
_IGNORED = ("annotations", "parsed", "id", "cache_control", "provider_specific_fields")
_OFF: dict[str, object] = {"images": [], "thinking_blocks": [], "reasoning_details": []}


def read_messages(fields: Fields, takes_images: bool) -> tuple[list[dict[str, object]], list[str]]:
    """The messages, with `{"type": "image"}` for each image, and those images in base64."""
    given = fields.need("messages", list)
    if not given:
        raise fields.refusal("messages", "is empty")
    check_limit(len(given), limits.MESSAGES, "messages", "messages")
    images: list[str] = []
    messages = [_message(each, f"messages[{index}]", images) for index, each in enumerate(given)]
    if images and not takes_images:
        raise fields.refusal("messages", "has an image, but this model is served for text alone")
    check_limit(len(images), limits.IMAGES, "images", "messages")
    return messages, images


def _message(given: object, path: str, images: list[str]) -> dict[str, object]:
    fields = Fields(given, path)
    role = fields.need("role", str)
    if role not in _ROLES:
        raise fields.refusal("role", f"must be one of {', '.join(_ROLES)}, not {role!r:.80}")
    message: dict[str, object] = {name: fields.take(name, kind) for name, kind in _PASSED.items()}
    calls = enumerate(fields.take("tool_calls", list) or ())
    message["tool_calls"] = [_call(Fields(call, f"{path}.tool_calls[{at}]")) for at, call in calls] or None
    if role == "assistant":
        content, refusal = fields.take("content", (str, list)), fields.take("refusal", str)
        content = content or refusal or ""
    else:
        content = fields.need("content", (str, list))
    if isinstance(content, list):
        content = [_part(part, f"{path}.content[{at}]", images) for at, part in enumerate(content)]
    fields.finish(_IGNORED, _OFF)
    stated = {name: value for name, value in message.items() if value is not None}
    return {"role": role, "content": content, **stated}


def _call(fields: Fields) -> dict[str, object]:
    kind, function = fields.choice("type", "function"), fields.inner("function")
    called = {
        "name": function.need("name", str),
        "arguments": function.take("arguments", (str, dict)) or "{}",
    }
    id = fields.take("id", str)
    return {**({} if id is None else {"id": id}), "type": kind, "function": called}


def _part(given: object, path: str, images: list[str]) -> dict[str, str]:
    fields = Fields(given, path)
    kind = fields.choice("type", "text", "image_url", "refusal")
    if kind != "image_url":
        return {"type": "text", "text": fields.need(kind, str)}
    image = fields.need(kind, (dict, str))
    url = image if isinstance(image, str) else Fields(image, f"{path}.image_url").need("url", str)
    images.append(image_data(url, f"{path}.image_url.url"))
    return {"type": "image"}
