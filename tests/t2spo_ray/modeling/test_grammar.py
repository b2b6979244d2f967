from t2spo_ray.modeling.grammar import GrammarCompiler, Matcher, json_format, unpack_mask
from tests.chats import chat


def test_a_mask_allows_no_spare_row_of_a_model_and_the_end_only_after_the_whole_value():
    words = chat()
    size, end = len(words.tokenizer), words.tokenizer.eos_token_id
    matcher = Matcher(GrammarCompiler(words).compile([json_format({"type": "string"})]))
    assert size % 32
    for token in words.encode_reply('"hello there"'):
        allowed = unpack_mask(matcher.mask(), size + 64)
        assert allowed[token] and allowed[end] == (token == end) and not allowed[size:].any()
        matcher.accept(token)
