"""What a test may expect of the file system that it runs on."""

import os
import resource


def can_evict(folder):
    """Whether a file in `folder` comes from a disk once its pages are dropped, as it does not on tmpfs."""
    with open(folder / "probe", "w+b", buffering=0) as file:
        file.write(os.urandom(1 << 16))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        os.pread(file.fileno(), 1, 0)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock > before
