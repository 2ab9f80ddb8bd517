"""Says whether another thread may be using the program's objects."""

import site
import sys
import sysconfig
import threading
import traceback


def has_company() -> bool:
    """Whether there is another thread, besides a library's own daemons, such as a progress bar's."""
    installed = ("<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    frames = sys._current_frames()

    def is_at_work(thread: threading.Thread) -> bool:
        stack = traceback.walk_stack(frames[thread.ident]) if thread.ident in frames else ()
        return not thread.daemon or any(
            not frame.f_code.co_filename.startswith(installed) for frame, _ in stack
        )

    others = [each for each in threading.enumerate() if each is not threading.current_thread()]
    # One that `threading` did not start belongs to a library.
    return any(is_at_work(each) for each in others if not each.name.startswith("Dummy-"))
