"""`/v1/embeddings` and `/v1/rerank`."""

import asyncio
import base64
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from aotc.runtime.tasks.batches import BATCH
from aotc.server import limits
from aotc.server.endpoints import Answer, json_response
from aotc.server.fields import Fields, texts_or_ids
from aotc.server.refusals import Refusal, check_limit
from aotc.server.visits import Visit
from aotc.server.worker import Worker

T = TypeVar("T")


async def embeddings(model: Any, name: str, worker: Worker, fields: Fields, visit: Visit) -> Answer:
    """The vector of each text, or of each list of token ids."""
    items = texts_or_ids(fields, "input")
    form = fields.choice("encoding_format", "float", "base64")
    dimensions = fields.count("dimensions", 1)
    fields.finish(ignored=("user",), off={"add_special_tokens": True})
    _check_sizes(items, "input")
    if len(set(map(type, items))) > 1:
        raise fields.refusal("input", "mixes strings and token ids")
    if isinstance(items[0], list) and not hasattr(model, "embed_ids"):
        raise fields.refusal("input", "must be text for this model")
    worker.admit(visit)

    def embed(batch: list[Any]) -> torch.Tensor:
        is_text = isinstance(batch[0], str)
        vectors = model.embed(batch) if is_text else model.embed_ids(batch)
        if dimensions not in (None, vectors.shape[1]):
            raise fields.refusal(
                "dimensions", f"must be {vectors.shape[1]}, the size of this model's vectors"
            )
        visit.prompt_tokens += model.count_tokens(batch) if is_text else sum(map(len, batch))
        return vectors

    vectors = await _in_batches(worker, embed, items, [len(item) for item in items])

    def write() -> Answer:
        rows = vectors.numpy().astype("<f4")
        written = rows.tolist() if form == "float" else [base64.b64encode(row).decode() for row in rows]
        data = [{"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(written)]
        return json_response({"object": "list", "data": data, "model": name, "usage": _usage(visit)})

    return await asyncio.to_thread(write)


async def rerank(model: Any, name: str, worker: Worker, fields: Fields, visit: Visit) -> Answer:
    """The documents in the order of their scores for a query, in the form that Cohere, Jina and vLLM use."""
    query = fields.need("query", str)
    documents = [
        each if isinstance(each, str) else Fields(each, f"documents[{at}]").need("text", str)
        for at, each in enumerate(fields.need("documents", list))
    ]
    top, returns_documents = fields.count("top_n", 0), fields.take("return_documents", bool) is not False
    fields.finish(ignored=("user",))
    if not documents:
        raise fields.refusal("documents", "is empty")
    _check_sizes([query], "query")
    _check_sizes(documents, "documents")
    check_limit(len(query) * len(documents), limits.BODY_BYTES, "characters of query in its pairs", "query")
    worker.admit(visit)

    def score(batch: list[tuple[str, str]]) -> torch.Tensor:
        logits = model.classify(batch).cpu()
        if logits.shape[1] != 1:
            raise Refusal(f"{name} has {logits.shape[1]} labels, and a reranker gives one score", "model")
        visit.prompt_tokens += model.count_tokens(batch)
        return torch.tensor([model.rank_labels(row)[0]["score"] for row in logits])

    pairs = [(query, document) for document in documents]
    scores = (await _in_batches(worker, score, pairs, list(map(len, documents)))).tolist()
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({"document": {"text": documents[at]}} if returns_documents else {})
        for at in sorted(range(len(scores)), key=lambda at: -scores[at])[: top or None]
    ]
    return json_response(
        {"id": f"rerank-{visit.id}", "model": name, "results": results, "usage": _usage(visit)}
    )


def _check_sizes(items: Sequence[Sequence[object]], param: str) -> None:
    check_limit(len(items), limits.INPUTS, "inputs", param)
    check_limit(max(map(len, items)), limits.INPUT_CHARACTERS, "characters in one input", param)


async def _in_batches(
    worker: Worker, run: Callable[[list[T]], torch.Tensor], items: Sequence[T], lengths: Sequence[int]
) -> torch.Tensor:
    """A row on the host for each item. Items of like length share a batch."""

    def on_host(places: list[int]) -> torch.Tensor:
        rows = run([items[place] for place in places]).cpu()
        if not rows.isfinite().all():
            raise Refusal("the model's result is NaN or infinite; build it with a wider --dtype", status=500)
        return rows

    order = sorted(range(len(items)), key=lengths.__getitem__)
    parts = [await worker.run(partial(on_host, order[at : at + BATCH])) for at in range(0, len(order), BATCH)]
    return await worker.run(lambda: torch.cat(parts)[torch.tensor(order).argsort()])


def _usage(visit: Visit) -> dict[str, int]:
    return {"prompt_tokens": visit.prompt_tokens, "total_tokens": visit.prompt_tokens}
