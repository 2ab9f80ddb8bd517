"""The largest input that the store accepts. docs/cache.md lists the same figures."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

MANIFEST_BYTES = 8 * MIB
MANIFEST_DEPTH = 64
BUNDLE_FILES = 20_000
BUNDLE_BYTES = 64 * GIB
DOCUMENT_BYTES = 256 * MIB
OBJECT_BYTES = 16 * GIB
ACTION_BYTES = 1 * MIB

# An import or a pull holds all of its manifests in memory.
TRANSFER_BUNDLES = 10_000
TRANSFER_MANIFEST_BYTES = 256 * MIB

ARCHIVE_ENTRIES = 200_000
ARCHIVE_BYTES = 256 * GIB
ARCHIVE_HEADER_BYTES = 16 * KIB
ARCHIVE_PATH_LENGTH = 1024
INDEX_BYTES = 1 * MIB


def describe(limit: int) -> str:
    """A limit in bytes as the docs give it."""
    unit, name = next(pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")) if limit >= pair[0])
    return f"{limit // unit} {name}"
