# A prewarmed image: the first stage compiles, and the second serves with no compiler and no download.
# From the root of an aotc checkout:
#   docker build -f examples/Dockerfile -t smollm2 .
#   docker run --rm --read-only --publish 127.0.0.1:8000:8000 --env AOTC_API_KEY smollm2
# Clients send the key that AOTC_API_KEY holds. Flags after the image's name go to aotc serve.
ARG BASE=python:3.12-slim-bookworm
ARG MODEL=HuggingFaceTB/SmolLM2-135M-Instruct

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/opt/huggingface AOTC_CACHE_DIR=/opt/aotc-cache
RUN python -m venv /opt/venv \
    && pip install --no-cache-dir torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
COPY pyproject.toml README.md /src/
COPY aotc /src/aotc
COPY cache_store /src/cache_store
RUN pip install --no-cache-dir /src

ARG MODEL
# The build needs only the config and the tokenizer. The rest is fetched so that the image runs offline.
RUN hf download "$MODEL" --include "*.json" --include "*.jinja" --include "model*.safetensors"
# A named target, since the machine that builds the image is not the one that runs it.
ARG TARGET=x86-64-v3
RUN aotc build --model "$MODEL" --target "$TARGET" && chmod -R a+rX /opt/huggingface /opt/aotc-cache

# The same base and the same venv, so torch, glibc and libstdc++ are those of the build.
FROM ${BASE}
COPY --from=build /opt /opt
ARG MODEL
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/opt/huggingface AOTC_CACHE_DIR=/opt/aotc-cache \
    HF_HUB_OFFLINE=1 MODEL=${MODEL}
USER 65532:65532
# Fails the image's build, rather than its first start, if a load would miss.
ARG TARGET=x86-64-v3
RUN aotc explain --model "$MODEL" --target "$TARGET"
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=5)"]
# With exec the server gets the SIGTERM of `docker stop`, and finishes its open requests.
ENTRYPOINT ["sh", "-c", "exec aotc serve --model \"$MODEL\" --host 0.0.0.0 \"$@\"", "aotc"]
