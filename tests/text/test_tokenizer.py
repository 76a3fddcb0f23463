import pickle

import numpy as np
import pytest
import tokenizers

from tokenstream.text.tokenizer import load_encoder, load_tokenizer

TEXTS = ["ab c", "", "z"]
IDS = [list(text.encode()) for text in TEXTS]


def code_points(text):
    return np.array([ord(character) for character in text])


class LikeNemo:
    def text_to_ids(self, text):
        return list(text.encode())

    def encode(self, text):
        return [1, *text.encode()]


class LikeSentencePiece:
    def encode(self, text):
        return list(text.encode())


def from_tokenizers():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(128)}, []))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("\1 $A", None, [("\1", 1)])
    return tokenizer


ENCODE_ONLY = [LikeNemo(), LikeSentencePiece(), from_tokenizers(), code_points]


@pytest.mark.parametrize("tokenizer", ["bytes", load_tokenizer("bytes"), *ENCODE_ONLY])
def test_every_kind_gives_ids_without_special_tokens_in_a_worker_too(tokenizer):
    encoder = pickle.loads(pickle.dumps(load_encoder(tokenizer)))
    assert [ids.tolist() for ids in encoder.encode(TEXTS)] == IDS


@pytest.mark.parametrize("tokenizer", ENCODE_ONLY)
def test_what_only_encodes_is_refused_where_a_vocabulary_is_needed(tokenizer):
    with pytest.raises(TypeError, match="transformers tokenizer"):
        load_tokenizer(tokenizer)
