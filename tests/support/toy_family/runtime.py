"""The runtime's half of a toy family, which fills in the masked tokens of a text."""

from aotc.runtime.closing import Closable
from aotc.runtime.execute.outputs import Output
from aotc.runtime.tasks.family import FamilyRuntime, RunResult, check_flags
from aotc.runtime.tasks.padded import PaddedProgram


class Filler(Closable):
    def __init__(self, rank):
        self._rank, self.manifest, self.device = rank, rank.manifest, rank.device
        self._logits = PaddedProgram(rank.program("logits"), rank.executor("logits", {}), rank.device)

    def __call__(self, input_ids):
        return Output(logits=self._logits({"input_ids": input_ids})[0])


def _run(model, flags):
    check_flags(flags, "prompt")
    ids = model([list(map(int, flags["prompt"].split()))]).logits[0].argmax(1).tolist()
    return [RunResult(flags["prompt"], {"token_ids": ids}, [" ".join(map(str, ids))])]


RUNTIME = FamilyRuntime(Filler, run=_run)
