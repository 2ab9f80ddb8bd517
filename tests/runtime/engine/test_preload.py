import subprocess
import sys

LATE = """
import threading, torch
from aotc.runtime.engine import preload

def load():
    threading.main_thread().join()
    with preload.preloading(torch.device("cuda"), torch.float16):
        print("loaded")

preload._call_once = lambda device, dtype: None
threading.Thread(target=load).start()
"""


def test_a_thread_that_outlives_the_main_one_can_load():
    done = subprocess.run([sys.executable, "-c", LATE], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("loaded\n", "")
