"""What transformers' beam search gives."""

import transformers


def eager_beams(eager, inputs, **options):
    """Each row's best answer. Its length is that of its beam's indices, as padding may equal a token."""
    found = transformers.GenerationMixin.generate(
        eager, **inputs, **options, return_dict_in_generate=True, output_scores=True
    )
    lengths = (found.beam_indices >= 0).sum(1).tolist()
    return [row[1 : 1 + length] for row, length in zip(found.sequences.tolist(), lengths, strict=True)]
