import numpy as np
import pytest
from matplotlib.image import imread

from tests.tiny import KINDS, tiny_model


def test_a_trained_file_shows_its_price_anywhere(train, cli, tmp_path):
    result = train(tiny_model(tmp_path, "dense"), 0.1)
    facts = cli.json("inspect", "-m", result["output"])
    assert facts["training"].items() <= result.items() and facts["training"]["max_kl"] == 0.1
    assert facts["bytes_per_token"] == result["bytes_per_token"]
    assert [layer["active_share"] for layer in facts["layers"]] == pytest.approx(
        [layer["active_share"] for layer in result["layers"]]
    )
    elsewhere = cli("inspect", "-m", result["output"], env={"HYBRID_CACHE": str(tmp_path / "other")}).stdout
    assert f"KL: {result['kl']:.4f}" in elsewhere and "thresholds" in elsewhere and "no profile" in elsewhere


def test_quantising_a_trained_file_drops_its_price(train, cli, tmp_path):
    cli.json("quantize", train(tiny_model(tmp_path, "dense"), 0.1)["output"], tmp_path / "smaller.gguf", "Q4_0")
    facts = cli.json("inspect", "-m", tmp_path / "smaller.gguf")
    assert facts["training"] is None and "thresholds" in {layer["selector"] for layer in facts["layers"]}


@pytest.mark.parametrize(("asked", "down"), [("Q4_1", "Q5_0"), ("Q5_1", "Q8_0"), ("Q6_K", "Q8_0"), ("Q5_0", "Q5_0")])
def test_a_quantised_sparse_file_still_loads(cli, tmp_path, asked, down):
    cli.json("quantize", tiny_model(tmp_path, "predictor"), tmp_path / "other.gguf", asked)
    assert {layer["down_type"] for layer in cli.json("inspect", "-m", tmp_path / "other.gguf")["layers"]} == {down}


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_is_shown_and_drawn(cli, tmp_path, kind):
    model, picture = tiny_model(tmp_path, kind), tmp_path / "picture.png"
    facts = cli.json("inspect", "-m", model)
    assert facts["plan"] is facts["training"] is None and facts["bytes"] < model.stat().st_size
    plan = cli.json("split", "-m", model, "--vram-budget", "700K", "--hot-device", "cpu", "-c", 64, "-t", 1)
    shown = cli.json("inspect", "-m", model, "--plot", picture, "-t", 1)["plan"]
    assert sum(shown["hot_neurons_by_layer"]) == plan["hot_neurons"] > 0 and shown["context"] == 64
    assert "Planned:" in cli("inspect", "-m", model).stdout
    assert all(panel[..., :3].std() > 0.05 for panel in np.split(imread(picture), 3, axis=1))


def test_a_picture_needs_no_plan_but_a_good_name(cli, tmp_path):
    model = tiny_model(tmp_path, "dense")
    assert ".png" in cli.error("inspect", "-m", model, "--plot", tmp_path / "picture.txt")
    assert "no folder" in cli.error("inspect", "-m", model, "--plot", tmp_path / "missing" / "picture.png")
    assert "no plan" in cli("inspect", "-m", model, "--plot", tmp_path / "picture.svg").stdout
    assert "An example placement" in (tmp_path / "picture.svg").read_text()
