"""How much the server takes of one request. docs/serving.md states the same numbers."""

BODY_BYTES = 64 << 20
ALL_BODY_BYTES = 1 << 30  # of all the requests that are open
BODY_PAUSE_SECONDS = 60
JSON_VALUES = 2_000_000
JSON_DEPTH = 128
FORM_FIELDS = 64

CHOICES = 128
SEQUENCES = 1024  # prompts times choices
MESSAGES = 10_000
TOOLS = 512
TOOLS_BYTES = 1 << 20
TOKEN_IDS = 4096  # in logit_bias or stop_token_ids, which every step of each sequence goes through
TOP_LOGPROBS = 20
PROMPT_LOGPROBS = 4_000_000
# Text is refused before it is tokenized if it is this many times longer than the context.
CHARACTERS_PER_TOKEN = 32
LEAST_CHARACTERS = 100_000
# For an encoder-decoder that states no length, as T5. Its memory grows with the square of a prompt's.
UNSTATED_LENGTH = 4096

IMAGES = 64
IMAGE_PIXELS = 64_000_000
ALL_IMAGE_PIXELS = 256_000_000
AUDIO_SECONDS = 2 * 3600

INPUTS = 4096  # texts to embed, or documents to rank
INPUT_CHARACTERS = 1_000_000

QUEUE = 4096
DRAIN_SECONDS = 25  # Kubernetes and torchrun kill a process 30 s after SIGTERM.
