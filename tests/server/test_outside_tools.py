"""schemathesis and lm-evaluation-harness. They are large, so each test runs only where its command is on the PATH."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import hybrid
from tests.server.conftest import PATIENCE
from tests.tiny import TOKENS, WORDS


def run_tool(name, folder, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    settings = {"HF_HOME": str(folder), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    command = [name, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    print(done.stdout[-1500:])


def test_schemathesis_finds_no_500(serve, files, tmp_path):
    url = serve(files.chat, slots=4, context=96).url + "/openapi.json"
    flags = ("--checks", "not_a_server_error", "--max-examples", 40, "--seed", 0, "--request-timeout", PATIENCE)
    run_tool("schemathesis", tmp_path, "run", url, *flags)


def test_lm_eval_scores_a_task_as_the_logits_do(noisy, files, tmp_path):
    choices = ["two", "five six", "the dog"]
    rows = [{"question": question, "choices": choices, "answer": 0} for question in ("one", "three four", "the cat")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "counting",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "counting.yaml").write_text(json.dumps(task))
    vocabulary = {"<unk>": 0, "</s>": 2} | {word[1:]: TOKENS.index(word) for word in WORDS}
    by_words = {"model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}, "added_tokens": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(by_words | {"pre_tokenizer": {"type": "Whitespace"}}))
    kind = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(kind))
    settings = f"model=tiny,base_url={noisy.url}/v1/completions,tokenizer={tmp_path},tokenizer_backend=huggingface"
    flags = ("--tasks", "counting", "--include_path", tmp_path, "--batch_size", 4, "--log_samples", "-o", tmp_path)
    run_tool("lm_eval", tmp_path, "--model", "local-completions", "--model_args", settings, *flags)

    model = hybrid.load(files.chat, threads=1)
    samples = [json.loads(line) for line in next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines()]
    assert len(samples) == len(rows)
    for sample in samples:
        for choice, (score, _) in zip(choices, sample["filtered_resps"], strict=True):
            question = sample["doc"]["question"]
            ids = model.tokenize(f"{question} {choice}", add_bos=False)
            logits = model.logits(ids).astype(np.float64)
            logprobs = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[np.arange(len(ids) - 1), ids[1:]]
            assert float(score) == pytest.approx(logprobs[len(question.split()) - 1 :].sum(), abs=1e-4)
