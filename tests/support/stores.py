"""Small bundles whose content follows from their name, and ways to look at a cache from outside."""

import hashlib
import io
import json
import os
import tarfile

from cache_store import Store, open_writer


def sha(data):
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def code(part):
    return f"code of {part};".encode() * 60


def object_name(part):
    digest = sha(code(part))
    return f"objects/{digest[:2]}/{digest}.so"


def publish(store, name, parts=None, plan=None):
    """Builds the bundle `name` as a compiler would. By default it has a shared object and one of its own."""
    with open_writer(store) as writer:
        objects = []
        for part in ("shared", name) if parts is None else parts:
            objects.append(writer.add_object(code(part), ".so"))
            writer.record_action(sha(f"compile {part}"), objects[-1], {"part": part})
        documents = {"rank_0/backbone.json": (plan or f"plan of {name}").encode()}
        return writer.publish(sha(name), {"name": name}, documents, objects)


def filled(root, *names):
    store = Store(root)
    for name in names:
        publish(store, name)
    return store


def whole_keys(store):
    """The keys that a reader sees, each of which must be whole."""
    keys = store.keys()
    assert [str(problem) for key in keys for problem in store.verify(key)] == []
    return set(keys)


def keys_of(*names):
    return {sha(name) for name in names}


def snapshot(root):
    """Every file's content, by its path from `root`."""
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def objects_in(store):
    return {name for name in snapshot(store.root) if name.startswith("objects/")}


def set_last_use(store, key, when):
    for path in (store.root / "bundles" / key).rglob("*"):
        os.utime(path, (when, when))


def reseal(fields):
    """A manifest with a right checksum and any content, as someone who read docs/cache.md would make it."""
    rest = json.dumps({name: value for name, value in fields.items() if name != "checksum"})[1:].encode()
    return b'{"checksum": "%s",\n%s' % (sha(rest).encode(), rest)


def read_tar(path):
    with tarfile.open(path) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def write_tar(path, files, extra=()):
    """An archive of `files`, followed by entries without content."""
    with tarfile.open(path, "w") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        for info in extra:
            archive.addfile(info)
    return path
