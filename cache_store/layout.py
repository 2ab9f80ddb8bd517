"""The names that a cache holds. Nothing that fails these patterns is ever written or deleted."""

import re

BUNDLES = "bundles"
OBJECTS = "objects"
ACTIONS = "actions"
LOCKS = "locks"
STAGING = "staging"
MANIFEST = "manifest.json"
INDEX = "index.json"
TAG = "CACHEDIR.TAG"
TOP_LEVEL = frozenset({BUNDLES, OBJECTS, ACTIONS, LOCKS, STAGING, INDEX, TAG})

TAG_TEXT = (
    b"Signature: 8a477f597d28d172789f06886806bc55\n"
    b"# This is an aotc cache. The signature tells backup tools to skip it: https://bford.info/cachedir/\n"
)

_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+=@-]{0,199}"
HASH = re.compile(r"[0-9a-f]{64}")
PREFIX = re.compile(r"[0-9a-f]{2}")  # a folder in `objects` or `actions`
OBJECT = re.compile(r"objects/([0-9a-f]{2})/(?P<sha256>\1[0-9a-f]{62})(?P<suffix>\.[a-z0-9]{1,16})")
ACTION = re.compile(r"actions/([0-9a-f]{2})/\1[0-9a-f]{62}")
DOCUMENT = re.compile(rf"bundles/(?P<key>[0-9a-f]{{64}})/(?P<path>{_PART}(?:/{_PART}){{0,3}})")


def is_hash(value: object) -> bool:
    return isinstance(value, str) and HASH.fullmatch(value) is not None


def bundle_folder(key: str) -> str:
    return f"{BUNDLES}/{key}"


def manifest_name(key: str) -> str:
    return f"{BUNDLES}/{key}/{MANIFEST}"


def manifest_key(name: str) -> str | None:
    """The key whose manifest has this name, or None if it names something else."""
    match = DOCUMENT.fullmatch(name)
    return match["key"] if match and match["path"] == MANIFEST else None


def object_name(sha256: str, suffix: str) -> str:
    return f"{OBJECTS}/{sha256[:2]}/{sha256}{suffix}"


def action_name(action: str) -> str:
    return f"{ACTIONS}/{action[:2]}/{action}"
