"""PowerInfer's files against the outputs that PowerInfer itself gave."""

import json

import numpy as np
import pytest

import hybrid
from tests.same_bits import GREEDY

NAMES = ("llama-f16", "bamboo-f16", "falcon-f16", "opt-f16", "llama-q4_0", "bamboo-q4_0")


@pytest.fixture(params=NAMES)
def recorded(shared, request):
    folder = shared / "powerinfer" / "models"
    models = {model["file"]: model for model in json.loads((folder / "expected.json").read_text("utf-8"))["models"]}
    assert len(models) == len(NAMES)
    model = models[f"{request.param}.powerinfer.gguf"]
    return model | {"path": folder / model["file"], "logits": np.load(folder / model["logits_file"])}


def test_logits_and_greedy_text(recorded):
    model = hybrid.load(recorded["path"])
    generation = model.generate(recorded["prompt_ids"], max_tokens=16, sampling=GREEDY)
    tokens = list(generation)
    assert abs(tokens[0].logits - recorded["logits"]).max() <= recorded["tolerance"]
    assert (generation.tokens, generation.text) == (recorded["greedy_ids"], recorded["greedy_text"])
    assert model.active_share == pytest.approx(recorded["kept_share"], abs=0.03)


def test_dense_ignores_the_predictor(recorded):
    model = hybrid.load(recorded["path"], dense=True)
    difference = abs(model.logits(recorded["prompt_ids"])[-1] - recorded["logits"]).max()
    assert difference == pytest.approx(recorded["measured_error"]["predictor_ignored"], rel=0.15)
    assert model.active_share == 1


def test_a_split_changes_no_bit(recorded):
    split = hybrid.load(recorded["path"], vram_budget="1M", hot_device="cpu", context=64)
    assert split.placement["hot_neurons"] > 0 and split.placement["cold_neurons"] > 0
    np.testing.assert_array_equal(*(m.logits(recorded["prompt_ids"]) for m in (split, hybrid.load(recorded["path"]))))
