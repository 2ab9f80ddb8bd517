"""A small hand-written decoder behind a stand-in for `Rank`, and the plain attention that judges it."""

from collections import Counter
from types import SimpleNamespace

import torch

from aotc.ir import codec
from aotc.ir.plan import Program
from aotc.ir.specs.kernels import StoredKernel
from aotc.ir.specs.programs import BackboneSpec
from aotc.layers.attention.spec import AttentionSpec
from aotc.layers.attention.triton_backend import CONVENTION, PAGE_SIZE
from aotc.runtime.weights.huge_pages import HugePages

VOCAB = 61
HIDDEN = 24
CONTEXT = 200
PLAIN = AttentionSpec(heads=4, kv_heads=2, head_dim=8, value_dim=8, dtype="float32", scale=0.5)
ODD = AttentionSpec(3, 1, 12, 4, "float32", 0.4, window=7, softcap=3.0, sinks=True)
CHUNKED = AttentionSpec(2, 2, 8, 8, "float32", 0.3, chunk=10)


def plain_attention(q, k, v, sinks, site):
    """One whole sequence, straight from the definition of `AttentionSpec`, in float64."""
    group = site.heads // site.kv_heads
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * site.scale
    if site.softcap:
        scores = site.softcap * torch.tanh(scores / site.softcap)
    key = torch.arange(len(k), device=q.device)
    query = key[:, None]
    seen = key <= query
    if site.window:
        seen &= key > query - site.window
    if site.chunk:
        seen &= key >= query // site.chunk * site.chunk
    scores = scores.masked_fill(~seen, -torch.inf)
    if site.sinks:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).to(q.dtype).contiguous()


class Toy:
    """Embeddings, an attention layer for each site, and a head."""

    def __init__(self, sites=(PLAIN, ODD, CHUNKED, PLAIN), device="cpu"):
        generator = torch.Generator().manual_seed(0)

        def random(*shape, scale=1.0):
            return (torch.randn(*shape, generator=generator) * scale).to(device)

        self.sites = tuple(sites)
        self.device = torch.device(device)
        self.tokens, self.positions = random(VOCAB, HIDDEN), random(CONTEXT, HIDDEN)
        self.head = random(HIDDEN, VOCAB, scale=0.2)
        self.layers = [
            (
                random(HIDDEN, site.heads * site.head_dim, scale=0.2),
                random(HIDDEN, site.kv_heads * site.head_dim, scale=0.2),
                random(HIDDEN, site.kv_heads * site.value_dim, scale=0.2),
                random(site.heads * site.value_dim, HIDDEN, scale=0.5),
                random(site.heads) if site.sinks else None,
            )
            for site in sites
        ]

    def forward(self, attend, token_ids, positions, logits_at):
        x = self.tokens.index_select(0, token_ids) + self.positions.index_select(0, positions)
        for number, (site, (wq, wk, wv, wo, sinks)) in enumerate(zip(self.sites, self.layers, strict=True)):
            x = torch.nn.functional.rms_norm(x, (HIDDEN,))
            q = (x @ wq).view(len(x), site.heads, -1)
            k, v = ((x @ w).view(len(x), site.kv_heads, -1) for w in (wk, wv))
            x = x + attend(q, k, v, sinks, number).view(len(x), -1) @ wo
        return x.index_select(0, logits_at) @ self.head

    def logits(self, ids, positions=None):
        """The logits of one whole sequence, with no cache and no batch."""
        rows = torch.arange(len(ids), device=self.device)

        def attend(q, k, v, sinks, number):
            return plain_attention(q, k, v, sinks, self.sites[number])

        positions = rows if positions is None else torch.as_tensor(positions, device=self.device)
        return self.forward(attend, torch.as_tensor(ids, device=self.device), positions, rows)

    def greedy(self, prompt, count, end_tokens=()):
        new = []
        while len(new) < count and not (new and new[-1] in end_tokens):
            new.append(int(self.logits([*prompt, *new])[-1].argmax()))
        return new


class ToyRank:
    """What a `Decoder` uses of a `Rank`. `kernels` maps kernel names to what `artifact` gives for them."""

    def __init__(self, toy, *, kernels=None, batch_sizes=(1, 2), level=2, end_tokens=None, group=None):
        self.toy = toy
        self.device, self.dtype = toy.device, torch.float32
        self.group = group
        self.capturable = group is None or group.capturable
        self.counts = Counter()
        self.stats = SimpleNamespace(count=lambda name, n=1, counts=self.counts: counts.update({name: n}))
        self.manifest = SimpleNamespace(
            recipe=SimpleNamespace(
                level=level, batch_sizes=batch_sizes, attention=None, dtype="float32", pp=1
            )
        )
        self.files = SimpleNamespace(
            name="toy",
            config={"eos_token_id": end_tokens},
            json=lambda name: None,
            find=lambda name: None,
            read=lambda name: None,
            hold=lambda names: None,
        )
        self.batches = []  # the rows of each forward pass
        self.before_cut = None
        self.pieces = {}
        self.borrows_weights = False
        self._kernels = kernels or {}

    def program(self, name):
        layers = tuple(codec.store_spec("attention", site) for site in self.toy.sites)
        kernels = {name: StoredKernel(name, CONVENTION, PAGE_SIZE) for name in self._kernels}
        spec = BackboneSpec(VOCAB, HIDDEN, CONTEXT, layers=layers)
        return Program((), pieces=self.pieces, kernels=kernels, spec=spec)

    def executor(self, name, ops):
        def attend(*args):
            if self.before_cut:
                self.before_cut()
            return ops["aotc.attention.default"](*args)

        def run(*tensors):
            assert all(x.dtype == torch.int64 and x.is_contiguous() and len(x) for x in tensors)
            self.batches.append(len(tensors[0]))
            return self.toy.forward(attend, *tensors)

        return SimpleNamespace(run=run)

    def huge_pages(self, executor):
        return HugePages({}, ())

    def artifact(self, file):
        return self._kernels[file]

    def open_all(self):
        self.counts["open_all"] += 1


def prompt(length, seed=0):
    return torch.randint(
        VOCAB, (length,), generator=torch.Generator().manual_seed(seed * 1000 + length)
    ).tolist()


def token_bytes(toy):
    return sum(4 * site.kv_heads * (site.head_dim + site.value_dim) for site in toy.sites)
