from tests.tiny import tiny_model
from tools import sparse_recipe


def test_from_original_weights_to_a_curve(cli, tmp_path, text, unseen, monkeypatch, capsys):
    monkeypatch.setattr(sparse_recipe, "hybrid", cli.json)  # the same commands, without a process for each
    folder, original, other = (
        tmp_path / "out",
        tiny_model(tmp_path, "dense", "F16"),
        tiny_model(tmp_path, "dense", "Q4_0"),
    )
    flags = ("-m", original, "-f", text, "--test", unseen, "-o", folder, "--max-kl", 0.02, 0.1, "--compare", other)
    sparse_recipe.main(list(map(str, (*flags, "-c", 128, "-r", 1, "-t", 1, "--vram-budget", "1G"))))
    dense, careful, bold, _ = (float(line.split()[-3]) for line in capsys.readouterr().out.splitlines()[1:])
    assert dense < careful <= dense + 0.03 < bold <= dense + 0.15
    assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert cli.json("inspect", "-m", folder / "Q8_0-kl0.1.gguf")["plan"]["budget_bytes"] == 1 << 30
