"""The vision-language model: a decoder, and the tower that makes its image embeddings."""
