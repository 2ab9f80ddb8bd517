"""Runs `aotc serve` on loopback as a user would, and makes a tiny chat model for it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import tokenizers
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.support.decoders import save_tiny
from tests.support.processes import ROOT, wait_until

SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} <tool_call></tool_call><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)


def save_chat_model(folder, context=512):
    """Saves a tiny llama that has a token for each byte, and returns it with its tokenizer."""
    names = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: id for id, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=TEMPLATE, pad_token=SPECIAL[0], eos_token=SPECIAL[2]
    )
    eager = save_tiny(folder, "llama", vocab_size=len(names), max_position_embeddings=context)
    tokenizer.save_pretrained(folder)
    return eager, tokenizer


@torch.no_grad()
def eager_answer(eager, ids, count, **options):
    """The new tokens of transformers' greedy search, with any end token."""
    made = eager.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)
    return made[0, len(ids) :].tolist()


class Server:
    """A running server. It has no compiler on its path."""

    def __init__(self, log, flags, key, env):
        self.key, self._log = key, log
        variables = {
            "PATH": "",
            "PYTHONPATH": str(ROOT),
            **({"AOTC_API_KEY": key} if key else {}),
            **dict(env),
        }
        command = [sys.executable, "-m", "aotc", "serve", "--port", "0", *map(str, flags)]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)

    def wait(self):
        """Returns once it serves."""
        wait_until(lambda: "serving " in self.log() or self.process.poll() is not None)
        found = re.search(r"serving .* at (http://\S+:(\d+))/v1", self.log())
        assert found, self.log()
        self.url, self.port = found[1], int(found[2])
        return self

    def log(self):
        return self._log.read_text()

    def client(self):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=120
        )

    def fetch(self, path, body=None, headers=(), method=None):
        """The status, text and headers of the answer to a request that no client library has tidied."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        sent = {**({"authorization": f"Bearer {self.key}"} if self.key else {}), **dict(headers)}
        request = urllib.request.Request(self.url + path, data, sent, method=method)
        try:
            answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read().decode(), answer.headers

    def metrics(self):
        """The value of each sample that has no labels."""
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        return {each.name: each.value for family in families for each in family.samples if not each.labels}


@contextlib.contextmanager
def starting(*flags, key=None, env=()):
    """A server with these flags, which may not be ready yet."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder) / "log", flags, key, env)
        try:
            yield server
        finally:
            server.process.kill()
            server.process.wait()


@contextlib.contextmanager
def serving(*flags, **options):
    """A server with these flags, once it is ready."""
    with starting(*flags, **options) as server:
        yield server.wait()
