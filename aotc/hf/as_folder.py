"""Gives transformers, which reads only folders, a model's files as they were when they were loaded."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from aotc.errors import Error
from aotc.hf.files import MAX_FILE_BYTES, ModelFiles
from aotc.platform.textfile import decode_text, read_bytes


def clean_contents(files: ModelFiles, names: Iterable[str]) -> dict[str, bytes | None]:
    """Each file's bytes, or None if the model has none. Text is UTF-8 with no BOM, as transformers needs."""
    contents: dict[str, bytes | None] = {}
    for name in names:
        file = files.read(name)
        if file and name.endswith(".json"):
            contents[name] = decode_text(file.data, file.path).encode()
        else:
            contents[name] = file.data.removeprefix(codecs.BOM_UTF8) if file else None
    return contents


@contextlib.contextmanager
def as_folder(files: ModelFiles, names: Iterable[str]) -> Iterator[Path]:
    """A folder with these files and config.json: the model's folder if it will do, else a copy."""
    contents = clean_contents(files, ("config.json", *names))
    config = files.read("config.json")
    if config and _holds(config.path.parent, contents):
        yield config.path.parent
        if not _holds(config.path.parent, contents):
            raise Error(f"the files of {files.name} changed while they were read", "try again")
        return
    with contextlib.ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aotc-")))
            for name, data in contents.items():
                if data is not None:
                    (folder / name).parent.mkdir(exist_ok=True)
                    (folder / name).write_bytes(data)
        except OSError as error:
            raise Error(
                f"transformers needs a copy of the files of {files.name}, which cannot be written: {error}",
                "point TMPDIR at a writable folder",
            ) from error
        yield folder


def _holds(folder: Path, contents: Mapping[str, bytes | None]) -> bool:
    return all(
        data == (read_bytes(folder / name, MAX_FILE_BYTES) if (folder / name).is_file() else None)
        for name, data in contents.items()
    )
