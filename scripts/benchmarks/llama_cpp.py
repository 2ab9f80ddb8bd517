"""llama.cpp as a peer on the CPU. It needs `llama-batched-bench` on PATH, and `pip install gguf`.

Build it for the machine (`-DGGML_NATIVE=ON`). A packaged build may use no AVX, and is then much slower.
"""

import json
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file

from aotc.bench.race import Load

# For each value of `--quantize`, the types of the linear layers and of the embedding.
_TYPES = {None: ("F32", "F32"), "int8": ("Q8_0", "Q8_0"), "int4": ("Q4_0", "Q8_0")}


class LlamaCpp:
    """A llama checkpoint, in float32 or in the like of a format of aotc's. Its times leave out sampling."""

    def __init__(self, checkpoint: Path, load: Load, quantize: str | None = None) -> None:
        if quantize not in _TYPES:
            raise SystemExit(f"llama.cpp has nothing like {quantize}")
        self._file = checkpoint / f"{_TYPES[quantize][0]}.gguf"
        if not self._file.exists():
            _convert(checkpoint, self._file, *_TYPES[quantize])
        self._flash = min(("on", "off"), key=lambda flash: self._seconds(load, flash))

    def generate(self, load: Load) -> float:
        """The seconds for the prompts and the new tokens, with the faster of its two attentions."""
        return self._seconds(load, self._flash)

    def _seconds(self, load: Load, flash: str) -> float:
        # The prompt gives the first new token.
        options = {"-npl": load.batch, "-npp": load.prompt, "-ntg": load.new - 1, "-fa": flash}
        options |= {"-c": load.batch * (load.prompt + load.new), "-t": torch.get_num_threads()}
        words = [str(word) for pair in options.items() for word in pair]
        command = ["llama-batched-bench", "-m", str(self._file), "--output-format", "jsonl", *words]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["t"]


def _convert(checkpoint: Path, file: Path, linears: str, embedding: str) -> None:
    """Writes the sizes and the weights, which is all that decides its speed."""
    import gguf

    config = json.loads((checkpoint / "config.json").read_text())
    if (config["model_type"], config["dtype"]) != ("llama", "float32"):
        raise SystemExit("the llama.cpp peer takes only a llama in float32")
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    for add, name in {
        writer.add_context_length: "max_position_embeddings",
        writer.add_embedding_length: "hidden_size",
        writer.add_block_count: "num_hidden_layers",
        writer.add_feed_forward_length: "intermediate_size",
        writer.add_head_count: "num_attention_heads",
        writer.add_head_count_kv: "num_key_value_heads",
        writer.add_rope_dimension_count: "head_dim",
        writer.add_layer_norm_rms_eps: "rms_norm_eps",
        writer.add_vocab_size: "vocab_size",
    }.items():
        add(config[name])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for path in checkpoint.glob("*.safetensors"):
        for key, tensor in load_file(path).items():
            name = names.get_name(key, try_suffixes=(".weight",))
            stored = "F32" if tensor.dim() == 1 else embedding if name == "token_embd.weight" else linears
            kind = gguf.GGMLQuantizationType[stored]
            writer.add_tensor(name, gguf.quants.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
