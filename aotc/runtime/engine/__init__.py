"""The generation loop and its client, and a decoder's batcher: pages, continuous batching and CUDA graphs."""
