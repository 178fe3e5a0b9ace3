import random

import pytest

from hybrid.text.stream import TextStream
from tests.text.vocabularies import byte_pair_keys, sentencepiece_keys, tokenizer_from


@pytest.fixture(params=[sentencepiece_keys, byte_pair_keys])
def tokenizer(request, tmp_path):
    return tokenizer_from(tmp_path / "vocabulary.gguf", request.param())


def run(tokenizer, ids, stop=(), at_start=True):
    stream = TextStream(tokenizer, stop, at_start)
    return [*map(stream.push, ids), stream.finish()], stream.stopped_by


def test_characters_come_whole(tokenizer):
    chunks, _ = run(tokenizer, tokenizer.encode("猫🙂"))
    assert [chunk for chunk in chunks if chunk] == ["猫", "🙂"]


def test_any_tokens_stream_to_their_decoded_text(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        ids = rng.choices(range(tokenizer.size), k=rng.randrange(12))
        chunks, stopped_by = run(tokenizer, ids)
        assert "".join(chunks) == tokenizer.decode(ids)
        assert stopped_by is None


def test_a_continuation_keeps_its_space(tmp_path):
    tokenizer = tokenizer_from(tmp_path / "vocabulary.gguf", sentencepiece_keys())
    assert run(tokenizer, tokenizer.encode("Hello"), at_start=False)[0] == ["", " Hello", ""]
    assert run(tokenizer, tokenizer.encode("Hello"), at_start=True)[0] == ["", "Hello", ""]


def test_stop_string_over_several_tokens(tokenizer):
    chunks, stopped_by = run(tokenizer, tokenizer.encode("five six six seven eight"), ["six seven", ""])
    assert ("".join(chunks), stopped_by) == ("five six ", "six seven")


def test_text_ends_before_the_earliest_stop_string(tokenizer):
    rng, parts = random.Random(1), ["Hello", "l", "lo", " ", "猫", "e"]
    for _ in range(1000):
        text = "".join(rng.choices(parts, k=rng.randrange(12)))
        stops = ["".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        found = [(text.find(stop), len(stop), stop) for stop in stops if stop in text]
        end, _, first = min(found, default=(len(text), 0, None))
        chunks, stopped_by = run(tokenizer, tokenizer.encode(text), stops)
        assert ("".join(chunks), stopped_by) == (text[:end], first)


def test_text_is_held_no_longer_than_it_must_be(tokenizer):
    ids = tokenizer.encode("axaabca", add_bos=False)[-7:]
    assert run(tokenizer, ids, ["abd"])[0] == ["", "ax", "", "a", "", "abc", "", "a"]
    stream = TextStream(tokenizer, ["x"])
    assert [(stream.push(token), stream.stopped_by) for token in ids[:3]] == [("a", None), ("", "x"), ("", "x")]
