"""Real child processes for the store's tests, and faults at each change that they make to the disk."""

import os
import signal
import traceback

DISK_CALLS = ("write", "fsync", "replace", "mkdir", "unlink", "rmdir")


def start(work):
    """Runs `work` in a forked child, which exits with what it returns."""
    pid = os.fork()
    if pid == 0:
        status = 99
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)
            status = work() or 0
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(status)
    return pid


def finish(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def fail_at(step, fault, calls=DISK_CALLS):
    """Calls `fault` in place of this process's disk call number `step`. Returns the calls seen."""
    seen = []

    def patch(name, real):
        def call(*arguments, **keywords):
            seen.append(name)
            if len(seen) == step + 1:
                if name == "write":
                    real(arguments[0], arguments[1][: len(arguments[1]) // 2])
                fault()
            return real(*arguments, **keywords)

        setattr(os, name, call)

    for name in calls:
        patch(name, getattr(os, name))
    return seen
