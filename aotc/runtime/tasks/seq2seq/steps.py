"""Runs the programs of an encoder-decoder: the encoder once, and the decoder a token at a time."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from aotc.ir.expr import symbols
from aotc.ir.specs.programs import Seq2SeqSpec
from aotc.ops.history import HISTORY
from aotc.runtime.closing import closed_error
from aotc.runtime.execute.executor import Executor
from aotc.runtime.execute.inference import refuse_autocast
from aotc.runtime.rank import Rank
from aotc.runtime.tasks.padded import PaddedProgram

_FIRST_CAPACITY = 32


class Stepper:
    """The programs `encoder` and `decoder`, which threads may share."""

    def __init__(self, rank: Rank) -> None:
        self.device, self._stats = rank.device, rank.stats
        executor = rank.executor("encoder", {}, replay=True)
        encoder = PaddedProgram(rank.program("encoder"), executor, rank.device)
        self.main, self.input_shape, self.input_length = encoder.main, encoder.shape, encoder.max_length
        self._thread = threading.local()
        self._encoder: PaddedProgram | None = encoder
        self._decoder: Executor | None = rank.executor("decoder", {HISTORY: self._history})
        program = rank.program("decoder")
        spec = program.spec_as(Seq2SeqSpec)
        self.vocab_size: int = spec.vocab_size
        self.context_length: int | None = spec.max_length
        tokens, *encoded = (each.shape for each in program.variants[0].inputs.values())
        # Some architectures, such as FSMT, fold the batch and the heads into one dimension.
        self.encodes_by_row = all(
            shape[:1] == tokens[:1] and tokens[0] not in symbols(*shape[1:]) for shape in encoded
        )

    def encode(self, inputs: Mapping[str, object]) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        """The encoder's last hidden state, and the tensors that the decoder takes from it."""
        if (encoder := self._encoder) is None:
            raise closed_error()
        self._stats.count("encoder_runs")
        return encoder(inputs)

    def step(
        self, tokens: torch.Tensor, encoded: Sequence[torch.Tensor], history: dict[int, torch.Tensor]
    ) -> torch.Tensor:
        """The logits that follow `tokens`. `history` has seen all of them but the last, and is given that."""
        if (decoder := self._decoder) is None:
            raise closed_error()
        refuse_autocast(tokens.device)
        self._thread.history = history
        try:
            with torch.no_grad():
                return decoder.run(tokens, *encoded)[0]
        finally:
            del self._thread.history

    def close(self) -> None:
        """Lets go of the weights, which an open stream would otherwise keep."""
        self._encoder = self._decoder = None

    def _history(self, new: torch.Tensor, length: int, slot: int) -> torch.Tensor:
        history = self._thread.history
        held = history.get(slot, new[:, :, :0])
        if held.shape[2] < length:
            history[slot] = new.new_empty((*new.shape[:2], max(2 * length, _FIRST_CAPACITY), new.shape[3]))
            history[slot][:, :, : held.shape[2]] = held
        kept = history[slot].narrow(2, 0, length)
        kept.narrow(2, length - 1, 1).copy_(new)
        return kept


class EncodedBatch:
    """A batch that the encoder has read."""

    def __init__(self, stepper: Stepper, inputs: Mapping[str, Any]) -> None:
        self.stepper, self._inputs = stepper, inputs
        self.hidden, self._tensors = stepper.encode(inputs)

    def __len__(self) -> int:
        return len(self.hidden)

    def token_ids(self, row: int) -> list[int]:
        """The ids that the encoder read in a row, padding included. Sound has none."""
        return torch.as_tensor(self._inputs["input_ids"][row]).tolist() if "input_ids" in self._inputs else []

    def pick(self, rows: Sequence[int]) -> Sequence[torch.Tensor]:
        """What the decoder takes for these rows of the batch, which may repeat."""
        if list(rows) == list(range(len(self))):
            return self._tensors
        if self.stepper.encodes_by_row:
            index = torch.tensor(rows, device=self.stepper.device)
            return [tensor.index_select(0, index) for tensor in self._tensors]
        given = {name: self._inputs.get(name) for name in (self.stepper.main, "attention_mask")}
        picked = {name: torch.as_tensor(each)[list(rows)] for name, each in given.items() if each is not None}
        return self.stepper.encode(picked)[1]


class Decoding:
    """Equally long `rows` of tokens, and the decoder's keys and values for them.

    `sources` gives the row of `encoded` that each one answers.
    """

    def __init__(self, encoded: EncodedBatch, sources: Sequence[int], rows: Sequence[list[int]]) -> None:
        self.rows = list(rows)
        self._stepper, self._encoded = encoded.stepper, encoded.pick(sources)
        self._history: dict[int, torch.Tensor] = {}
        self._seen = 0

    def logits(self) -> torch.Tensor:
        """The logits of the token after each row. Call it once for each length of the rows."""
        tokens = torch.tensor(self.rows, device=self._stepper.device)
        for length in range(self._seen + 1, tokens.shape[1]):
            self._stepper.step(tokens[:, :length], self._encoded, self._history)
        self._seen = tokens.shape[1]
        return self._stepper.step(tokens, self._encoded, self._history)

    def append(self, tokens: Sequence[int]) -> None:
        """Adds a token to each row."""
        self.rows = [[*row, token] for row, token in zip(self.rows, tokens, strict=True)]

    def reorder(self, parents: Sequence[int]) -> None:
        """Makes each row a copy of the row `parents` names, which must answer the same source."""
        self.rows = [self.rows[parent] for parent in parents]
        index = torch.tensor(parents, device=self._stepper.device)
        for held in self._history.values():
            filled = held.narrow(2, 0, self._seen)
            filled.copy_(filled.index_select(0, index))
