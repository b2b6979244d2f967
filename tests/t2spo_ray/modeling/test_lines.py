"""Tokenizing line by line, against the whole text, with each kind of tokenizer that the supported families have."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from t2spo_ray.modeling import lines
from t2spo_ray.modeling.lines import LineEncoder

PIECES = ["\n", "\n", "\n\n", " ", "  ", "\t", "\r", ".", ">", "'s", "go", "Go", "x", "12", "é", "\u0301", "<|user|>"]
SPLITS = {"GPT-2": True, "Qwen": True, "SentencePiece": True, "Phi-3": False, "tokens across lines": False}


def tokenizer_of(kind):
    inner = Tokenizer(models.BPE())
    texts = [a + b + c for a in PIECES for b in PIECES for c in PIECES]
    if kind == "GPT-2":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "Qwen":
        inner.normalizer = normalizers.NFC()
        steps = [
            pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated"),
            pre_tokenizers.ByteLevel(False, False, False),
        ]
        inner.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        texts = texts if kind == "tokens across lines" else ["\n", *(text.replace("\n", "") for text in texts)]
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    inner.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    )
    inner.add_special_tokens([AddedToken("<|user|>", rstrip=kind == "Phi-3", normalized=False)])
    return PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("kind", SPLITS)
def test_the_ids_are_those_of_the_whole_text(kind, monkeypatch):
    monkeypatch.setattr(lines, "KEPT_TOKENS", 200)
    encode = LineEncoder(tokenizer := tokenizer_of(kind))
    assert encode._splits == SPLITS[kind]

    @settings(max_examples=300)
    @given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
    def check(text):
        assert encode(text) == tokenizer.encode(text, add_special_tokens=False)

    check()


def test_only_new_lines_reach_the_tokenizer():
    encode, seen = LineEncoder(tokenizer := tokenizer_of("Qwen")), []
    encode("Go\ngo 1\ngo 2\nx")
    encode._tokenizer = lambda texts, **options: seen.extend(texts) or tokenizer(texts, **options)
    encode("Go\ngo 2\ngo 12\ngo 1\nx")
    assert seen == ["x\ngo 12\nx"]
