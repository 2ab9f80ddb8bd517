"""Gives a model's files the record of a tokenizer, as a load does."""

from dataclasses import replace

from aotc.hf.files import BuiltTokenizer
from aotc.hf.tokenizer_record import tokenizer_digest


def with_record(files, record):
    return replace(files, built=BuiltTokenizer(tokenizer_digest(replace(files)), record, "aotc build"))
