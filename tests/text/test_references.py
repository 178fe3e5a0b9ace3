"""The tokenizers beside llama.cpp's and PowerInfer's recorded ids, and beside the models' own tokenizers."""

import json
import random

import pytest
import tokenizers

from hybrid.formats.gguf_file import open_model_file
from hybrid.text.merging import BytePairs
from hybrid.text.pretokenizers import PRE_TOKENIZERS
from hybrid.text.tokenizer import load_tokenizer
from tests.hub import snapshot
from tests.text.vocabularies import random_text, tokenizer_from


@pytest.mark.parametrize("name", ["falcon", "gpt-2", "llama-spm", "starcoder"])
def test_llama_cpp_vocabularies(shared, name):
    path = shared / "tokenizers" / f"ggml-vocab-{name}.gguf"
    tokenizer = load_tokenizer(open_model_file(path))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text, add_bos=False, parse_special=False) == ids
        assert tokenizer.decode(ids) == text


def test_powerinfer_prompts(shared):
    folder = shared / "powerinfer" / "models"
    for model in json.loads((folder / "expected.json").read_bytes())["models"]:
        tokenizer = load_tokenizer(open_model_file(folder / model["file"]))
        assert tokenizer.encode(model["prompt"]) == model["prompt_ids"]
        assert tokenizer.encode(" " + model["prompt"]) == model["prompt_ids_with_leading_space"]
        assert tokenizer.decode(model["prompt_ids"] + model["greedy_ids"]) == model["prompt"] + model["greedy_text"]


@pytest.mark.parametrize(
    ("repo_id", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt-2")],
)
def test_the_models_own_tokenizers(tmp_path, repo_id, pre):
    source = (snapshot(repo_id) / "tokenizer.json").read_text(encoding="utf-8")
    theirs = tokenizers.Tokenizer.from_str(source)
    added = theirs.get_added_tokens_decoder()
    ids = range(theirs.get_vocab_size())
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [theirs.id_to_token(token) for token in ids],
        "token_type": [3 if token in added else 1 for token in ids],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in json.loads(source)["model"]["merges"]],
    }
    ours, rng = tokenizer_from(tmp_path / "vocabulary.gguf", keys), random.Random(0)
    for _ in range(500):
        text = random_text(rng, 20) + rng.choice(list(added.values())).content + random_text(rng, 20)
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids, repr(text)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("llama-bpe", ["HTTPServerError", "'S", " ", "123", "45", " a", "/b", "?\n", "/", " ", " 猫x"]),
        ("qwen2", ["HTTPServerError", "'S", " ", *"12345", " a", "/b", "?\n", "/", " ", " 猫x"]),
        ("tekken", ["HTTPServer", "Error", "'S", " ", *"12345", " a", "/b", "?\n/", " ", " 猫x"]),
        ("gpt-4o", ["HTTPServer", "Error'S", " ", "123", "45", " a", "/b", "?\n/", " ", " 猫x"]),
        ("deepseek-v3", ["HTTPServerError", "'S", " ", "123", "45", " a", "/b", "?\n", "/", "  ", "猫", "x"]),
    ],
)
def test_families_differ_where_they_should(pre, words):
    assert BytePairs({}, [], PRE_TOKENIZERS[pre]).words("HTTPServerError'S 12345 a/b?\n/  猫x") == words
