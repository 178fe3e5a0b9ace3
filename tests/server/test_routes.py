"""llama.cpp's routes and OpenAI's completions, mostly on a model whose words are known."""

import math

import numpy as np
import pytest

import hybrid
from hybrid.text.constraint import Constraints
from tests.cli.scripted import EOS, words

GREEDY = {"temperature": 0}


def test_completion_has_the_fields_of_both_servers(scripted):
    reply = scripted.ask("/completion", prompt="four", n_predict=400, seed=7, cache_prompt=False, **GREEDY)
    assert (reply["content"], reply["tokens"]) == (" five six seven", words("five six seven"))
    assert (reply["stop"], reply["stop_type"], reply["stopped_eos"], reply["truncated"]) == (True, "eos", True, False)
    assert (reply["tokens_predicted"], reply["tokens_evaluated"], reply["tokens_cached"]) == (3, 2, 0)
    assert reply["generation_settings"]["seed"] == 7
    timings = reply["timings"]
    assert timings["predicted_n"] == 3 and timings["prompt_ms"] > 0
    assert timings["predicted_per_second"] == pytest.approx(3000 / timings["predicted_ms"])


def test_a_prompt_of_texts_and_ids(scripted):
    assert scripted.ask("/completion", prompt=["one", *words("two"), "three"])["prompt"] == "<s> one two three"
    assert "no token 9999" in scripted.refused("/completion", prompt=[9999])


@pytest.mark.parametrize(("stop", "text"), [("six seven", " five "), ("seven!", " five six seven"), ("ve s", " fi")])
def test_stop_strings_streamed_or_not(scripted, stop, text):
    body = {"prompt": "one two three four", "stop": [stop], **GREEDY}
    assert scripted.ask("/completion", **body)["content"] == text
    assert "".join(event["content"] for event in scripted.events("/completion", **body)) == text
    assert scripted.ask("/v1/completions", **body)["choices"][0]["text"] == text
    assert "".join(event["choices"][0]["text"] for event in scripted.events("/v1/completions", **body)[:-1]) == text


def test_characters_stream_whole_and_any_end_token_ends_the_reply(scripted):
    *events, done = scripted.events("/v1/completions", prompt="cat", **GREEDY)
    assert [text for event in events if (text := event["choices"][0]["text"])] == ["猫", "🙂"]
    assert (events[-1]["choices"][0]["finish_reason"], done) == ("stop", "[DONE]")


def test_a_model_without_a_template_chats_in_chatml(scripted):
    messages = [{"role": "user", "content": "cat"}]
    assert scripted.ask("/apply-template", messages=messages)["prompt"].startswith("<|im_start|>user\ncat<|im_end|>")
    choice = scripted.ask("/v1/chat/completions", messages=messages, **GREEDY)["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("one two three four five six seven", "stop")


def test_the_context_refuses_a_long_prompt_and_ends_an_endless_reply(scripted):
    error = scripted.post("/v1/completions", json={"prompt": [270] * 300}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    message = scripted.refused("/v1/completions", prompt=[270] * 300)
    assert "300" in message and "128" in message
    reply = scripted.ask("/v1/completions", prompt="the", **GREEDY)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 128)
    assert scripted.ask("/completion", prompt="the", **GREEDY)["truncated"]
    assert scripted.service.scheduler.load() == (0, 0)


def test_a_quantised_cache_ends_cleanly_at_the_context(serve, files):
    server = serve(files.chat, context=128, cache_type_k="q8_0", cache_type_v="q4_0")
    assert server.ask("/completion", prompt="one", ignore_eos=True)["tokens_predicted"] == 126


def test_seeds(noisy):
    replies = [noisy.ask("/completion", prompt="one", temperature=1, n_predict=20, seed=s) for s in (7, 7, 8, -1, -1)]
    assert replies[0]["tokens"] == replies[1]["tokens"] != replies[2]["tokens"]
    seeds = [reply["generation_settings"]["seed"] for reply in replies]
    assert seeds[:3] == [7, 7, 8] and seeds[3] != seeds[4]
    both = noisy.ask("/v1/completions", prompt="one", temperature=1, max_tokens=20, seed=7, n=2)
    assert [choice["text"] for choice in both["choices"]] == [reply["content"] for reply in replies[1:3]]
    assert both["usage"]["prompt_tokens"] == 2


def test_null_means_the_default(scripted):
    nulls = dict.fromkeys(("stop", "max_tokens", "temperature", "top_p", "logit_bias", "stream", "n", "suffix"))
    body = {"prompt": "five", "seed": 0}
    assert (
        scripted.ask("/v1/completions", **body, **nulls)["choices"]
        == scripted.ask("/v1/completions", **body)["choices"]
    )


def test_greedy_replies_have_five_real_candidates(noisy):
    body = {"prompt": "one", "max_tokens": 8, "ignore_eos": False, **GREEDY}
    for entry in noisy.ask("/completion", n_probs=5, **body)["completion_probabilities"]:
        values = [top["logprob"] for top in entry["top_logprobs"]]
        assert len(values) == 5 and values == sorted(values, reverse=True) and all(map(math.isfinite, values))
        assert (entry["id"], entry["logprob"]) == (entry["top_logprobs"][0]["id"], values[0])
        assert entry["probs"][0] == {"tok_str": entry["content"], "prob": math.exp(values[0])}
    columns = noisy.ask("/v1/completions", logprobs=5, **body)["choices"][0]["logprobs"]
    assert [next(iter(top)) for top in columns["top_logprobs"]] == columns["tokens"] != []
    assert {len(top) for top in columns["top_logprobs"]} == {5}


def test_echo_scores_the_prompt_as_a_plain_softmax_does(noisy, files):
    model, text = hybrid.load(files.chat, threads=1), "one two three the cat " * 40
    ids, logits = model.tokenize(text), model.logits(text).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[np.arange(len(ids) - 1), ids[1:]]
    for _ in range(2):  # the second time it is cached
        choice = noisy.ask("/v1/completions", prompt=text, echo=True, logprobs=1, max_tokens=0)["choices"][0]
        columns = choice["logprobs"]
        assert choice["text"] == text and columns["token_logprobs"][0] is None
        np.testing.assert_allclose(columns["token_logprobs"][1:], expected, atol=1e-5)
        assert columns["text_offset"][:4] == [0, 0, 3, 7]


def test_echo_lists_the_end_token_since_scorers_drop_the_last_entry(scripted):
    choice = scripted.ask("/v1/completions", prompt="six seven", echo=True, logprobs=1, max_tokens=1)["choices"][0]
    assert choice["logprobs"]["tokens"] == ["<s>", " six", " seven", "</s>"]


def test_bias_and_penalties(scripted):
    for bias in ({str(EOS): 1000}, [[EOS, 1000]]):
        assert scripted.ask("/completion", prompt="the", logit_bias=bias)["content"] == ""
    body = {"prompt": "the dog the", "n_predict": 1, **GREEDY}
    assert scripted.ask("/completion", **body)["content"] == " dog"
    assert scripted.ask("/completion", **body, presence_penalty=100)["content"] != " dog"
    assert scripted.ask("/completion", **body, logit_bias=[[" dog", False]])["content"] != " dog"


def test_grammars(noisy):
    assert noisy.ask("/completion", prompt="one", grammar='root ::= "▁猫" | "▁猫"')["content"] == "▁猫"
    assert "GBNF" in noisy.refused("/completion", prompt="one", grammar="root ::= (")
    assert "cannot be used" in noisy.refused("/completion", prompt="one", json_schema={"type": "colour"})
    banned = [[token, False] for token in range(3, noisy.service.tokenizer.size)]
    assert "banned" in noisy.refused("/completion", prompt="one", json_schema={}, logit_bias=banned, stream=True)


def test_tokenize_and_the_rest(scripted):
    tokens = scripted.ask("/tokenize", content="one 猫")["tokens"]
    assert scripted.ask("/detokenize", tokens=tokens) == {"content": "one 猫"}
    pieces = scripted.ask("/tokenize", content="one 猫", add_special=True, with_pieces=True)["tokens"]
    assert [entry["piece"] for entry in pieces] == ["<s>", " one", " ", [0xE7], [0x8C], [0xAB]]
    assert "no token" in scripted.refused("/detokenize", tokens=[9999])
    props = scripted.get("/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (1, 128)


def test_spellings_of_llama_cpp_clients(scripted):
    usual = scripted.ask("/completion", prompt="one", top_k=1)["tokens"]
    assert scripted.ask("/completion", prompt="one", top_k=1.0, n_predict=-2, n_cmpl=1)["tokens"] == usual
    assert "top_k" in scripted.refused("/completion", prompt="one", top_k=1.5)
    assert "n_cmpl" in scripted.refused("/completion", prompt="one", n_cmpl=2)
    assert scripted.get("/models").json() == scripted.get("/v1/models").json()


def test_the_choices_of_a_request_compile_its_grammar_once_and_follow_it_apart(noisy, monkeypatch):
    body, compiled, start = {"prompt": "one", "grammar": "root ::= [a-z]{9}", "temperature": 9}, [], Constraints.start
    alone = [noisy.ask("/v1/completions", seed=seed, **body)["choices"][0]["text"] for seed in range(3)]
    monkeypatch.setattr(Constraints, "start", lambda self, lark: compiled.append(lark) or start(self, lark))
    together = [choice["text"] for choice in noisy.ask("/v1/completions", seed=0, n=3, **body)["choices"]]
    assert together == alone and len(set(alone)) == 3 and len(compiled) == 1


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= w "x!" # root\nw ::= [a-z]+',
        'root ::= ("x"+)? "!"',
        'root ::= "y" root | "xx!"',
        'root ::= "xx!" | "root"',
    ],
)
def test_grammars_mean_what_they_do_in_llama_cpp(noisy, grammar):
    body = {"prompt": "one", "n_predict": 9, "temperature": 0, "logit_bias": [["x", 50], ["!", 90]]}
    assert noisy.ask("/completion", grammar=grammar, **body)["content"] in ("xx!", "!")
