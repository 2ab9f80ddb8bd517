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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tokenizers
import torch
import transformers
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from aotc.server.app import handlers_for, make_app
from aotc.server.endpoints import Traffic
from aotc.server.metrics import Metrics
from aotc.server.settings import Settings, listen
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


@dataclass
class Server:
    """A running server. Only one that is a process has a log."""

    port: int
    key: str | None = None
    process: subprocess.Popen | None = None
    log: Callable[[], str] | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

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
def serving(*flags, key=None, env=(), launcher=()):
    """`aotc serve` with these flags and no compiler on its path, once it is ready."""
    variables = {"PATH": "", "PYTHONPATH": str(ROOT), **({"AOTC_API_KEY": key} if key else {}), **dict(env)}
    command = [sys.executable, *launcher, "-m", "aotc", "serve", "--port", "0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name).read_text
        process = subprocess.Popen(command, env=os.environ | variables, stdout=output, stderr=output)
        try:
            wait_until(lambda: "serving " in log() or process.poll() is not None)
            found = re.search(r"serving .* at http://127.0.0.1:(\d+)/v1", log())
            assert found, log()
            yield Server(int(found[1]), key, process, log)
        finally:
            # torchrun's ranks would outlive a launcher that is killed.
            process.terminate() if launcher else process.kill()
            process.wait()


@contextlib.contextmanager
def serving_here(model):
    """The same routes from a thread of this process, which saves the seconds that importing torch takes."""
    settings, metrics = Settings("tiny"), Metrics()
    handlers, runner = handlers_for(model, settings, metrics, print, None)
    app = make_app(model, handlers, settings, metrics, Traffic())
    server = uvicorn.Server(uvicorn.Config(app, interface="asgi3", lifespan="off", log_config=None))
    with listen(settings.host, 0) as listener, ThreadPoolExecutor(1) as thread:
        thread.submit(server.run, [listener])
        try:
            yield Server(listener.getsockname()[1])
        finally:
            server.should_exit = True
    runner.close()
