import io
import json

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import Regex, Tokenizer, normalizers
from tokenizers import pre_tokenizers as pre

from hybrid.errors import HybridError
from hybrid.formats.hf.folder import Settings
from hybrid.formats.hf.vocabulary import tokenizer_metadata
from tests.formats.tiny_hf import CHAT_TEMPLATE, TEXT, save_tokenizer
from tests.hub import snapshot

BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def read(folder, size=400):
    metadata = tokenizer_metadata(folder, Settings(folder / "config.json", {}), size)
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}


def change(folder, **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture
def folder(tmp_path):
    save_tokenizer(tmp_path, 384, sentencepiece=False)
    return tmp_path


def test_byte_level(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [4, 2, 3]}')
    keys, tokenizer = read(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert (keys["model"], keys["pre"], keys["add_bos_token"]) == ("gpt2", "gpt-2", False)
    assert [keys[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [1, 2, 4, 3]
    assert all(keys["tokens"][number] == text for text, number in tokenizer.get_vocab().items())
    assert keys["token_type"][[4, 5, 399]].tolist() == [TokenType.CONTROL, TokenType.NORMAL, TokenType.UNUSED]
    assert keys["chat_template"] == CHAT_TEMPLATE
    with pytest.raises(HybridError, match="and the model 300"):
        read(folder, 300)


def test_vocab_and_merges_files_stand_in_for_tokenizer_json(folder):
    expected = read(folder)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"bos_token": {"content": "</s>"}, "add_bos_token": true}')
    keys = read(folder)
    assert (keys["tokens"], keys["merges"]) == (expected["tokens"], expected["merges"])
    assert (keys["bos_token_id"], keys["add_bos_token"]) == (2, True)


def test_patterns_from_transformers_are_recognised(folder):
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    llama3 = TikTokenConverter().pattern
    for pattern, whole_words, name in [
        (PRETOKENIZE_REGEX, False, "qwen2"),
        (llama3, True, "llama-bpe"),
        (llama3, False, "dbrx"),
    ]:
        model = Tokenizer.from_file(str(folder / "tokenizer.json")).model
        model.ignore_merges = whole_words
        change(folder, model=model, pre_tokenizer=pre.Sequence([pre.Split(Regex(pattern), "isolated"), BYTES]))
        assert read(folder)["pre"] == name


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"pre_tokenizer": pre.Sequence([pre.Split(Regex("[xyz]+"), "isolated"), BYTES])}, r"pre-tokenizer \[xyz\]"),
        ({"pre_tokenizer": pre.ByteLevel(add_prefix_space=True)}, "add_prefix_space"),
        ({"normalizer": normalizers.Lowercase()}, "Lowercase"),
    ],
)
def test_unknown_steps_are_refused_by_name(folder, parts, message):
    change(folder, **parts)
    with pytest.raises(HybridError, match=message):
        read(folder)


def test_sentencepiece_model(tmp_path):
    proto = io.BytesIO()
    options = {"vocab_size": 340, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT]), model_writer=proto, **options)
    (tmp_path / "tokenizer.model").write_bytes(proto.getvalue())
    (tmp_path / "added_tokens.json").write_text('{"<|end|>": 340, "<tool>": 341}')
    (tmp_path / "special_tokens_map.json").write_text('{"bos_token": "<s>", "eos_token": "<|end|>"}')
    keys, model = read(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    assert keys["tokens"][:342] == [*map(model.id_to_piece, range(340)), "<|end|>", "<tool>"]
    assert keys["scores"][3:340].tolist() == list(map(model.get_score, range(3, 340)))
    kinds = [TokenType(kind).name for kind in keys["token_type"][[0, 1, 3, 339, 340, 341]]]
    assert kinds == ["UNKNOWN", "CONTROL", "BYTE", "NORMAL", "CONTROL", "USER_DEFINED"]
    assert (keys["model"], keys["eos_token_id"], keys["add_bos_token"], keys["add_space_prefix"]) == (
        "llama",
        340,
        True,
        True,
    )


def test_sentencepiece_scores_follow_the_merges(tmp_path):
    save_tokenizer(tmp_path, 384, sentencepiece=True)
    keys = read(tmp_path)
    merges = json.loads((tmp_path / "tokenizer.json").read_text("utf-8"))["model"]["merges"]
    scores = [keys["scores"][keys["tokens"].index("".join(merge))] for merge in merges]
    assert scores == sorted(set(scores), reverse=True)
    assert (keys["model"], keys["add_bos_token"], keys["add_space_prefix"]) == ("llama", True, True)


def test_named_templates_and_the_template_file(folder):
    templates = [{"name": "default", "template": "a"}, {"name": "tool-use", "template": "b"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert (read(folder)["chat_template"], read(folder)["chat_template.tool_use"]) == ("a", "b")
    (folder / "chat_template.jinja").write_bytes(b"c\r\n")
    assert read(folder)["chat_template"] == "c\n"


def test_smollm2():
    keys = read(snapshot("HuggingFaceTB/SmolLM2-135M-Instruct"), 49152)
    assert (keys["pre"], keys["bos_token_id"], keys["eos_token_id"], keys["add_bos_token"]) == ("smollm", 1, 2, False)
