"""The work that a limit counts, against arithmetic on the eager model's weights."""

import pytest
import torch

import aotc
from aotc.bench.work import Work
from aotc.cache.manifest import read_program
from cache_store import Store
from tests.support.decoders import save_tiny


def work_of(folder, **options):
    aotc.build(folder, cache_dir=folder / "cache", level=0, **options)
    with aotc.load(folder, cache_dir=folder / "cache", **options) as model:
        return Work(
            read_program(Store(folder / "cache"), model.manifest, 0, "backbone"), model.weight_types()
        )


def test_a_step_reads_every_dense_matrix_the_chosen_experts_and_its_keys(tmp_path):
    eager = save_tiny(tmp_path, "mixtral", num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=2)
    weights = {name: w for name, w in eager.named_parameters() if "embed" not in name}
    dense, experts = (sum(w.numel() for w in weights.values() if w.dim() == dims) for dims in (2, 3))
    token = 2 * 2 * eager.model.layers[0].self_attn.k_proj.out_features
    work = work_of(tmp_path)
    assert work.step_bytes(1, 10) == 4 * (dense + experts / 2 + 10 * token)
    assert work.step_bytes(3, 10) == 4 * (dense + experts * 7 / 8 + 30 * token)
    assert work.step_operations(3) == 2 * 3 * (dense + experts // 2)
    assert [rows for _, rows in work.prompt_rows(5)[-3:]] == [10, 10, 1]


def test_a_quantized_layer_counts_its_codes_and_scales(tmp_path):
    eager = save_tiny(tmp_path, "llama", num_hidden_layers=1, tie_word_embeddings=False)
    linears = [each for each in eager.modules() if isinstance(each, torch.nn.Linear)]
    products = work_of(tmp_path, quantize="int8").products
    assert sum(each.outputs * each.inputs for each in products) == sum(m.weight.numel() for m in linears)
    stored = sum(m.weight.numel() + 4 * m.out_features for m in linears)
    assert sum(each.nbytes for each in products) == pytest.approx(stored)
