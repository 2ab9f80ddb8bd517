"""A rank of `aotc run` whose model says its prompt back, or fails as the prompt says."""

import os
import signal
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist

from aotc import Completion, Error, api
from aotc.api.launch import serve_rank


class Echo:
    manifest = SimpleNamespace(task="generate")

    def encode(self, text, chat):
        return list(map(ord, f"<{text}>" if chat else text))

    def decode(self, ids):
        return "".join(map(chr, ids))

    def stream(self, ids, max_new_tokens=128, details=True):
        return (Completion(chr(token), [token], None, len(ids)) for token in ids[:max_new_tokens])


class RankedEcho(Echo):
    """Adds the number of threads that all ranks have together."""

    def stream(self, ids, max_new_tokens=128, details=True):
        dist.init_process_group("gloo")
        if dist.get_rank() == 1 and self.decode(ids) == "raise":
            raise Error("rank 1 has bad weights", "replace them")
        if dist.get_rank() == 1 and self.decode(ids) == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.decode(ids) == "stay":
            print("generating", flush=True)
            time.sleep(600)
        threads = torch.tensor(int(os.environ["OMP_NUM_THREADS"]))
        dist.all_reduce(threads)
        dist.destroy_process_group()
        return super().stream([*ids, *map(ord, f" {threads.item()}")], max_new_tokens)


if __name__ == "__main__":
    api.load = lambda **_: RankedEcho()
    serve_rank()
