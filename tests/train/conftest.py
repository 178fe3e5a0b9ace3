import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.train.models import language, train_relu_model


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(language(8000, 2))
    return path


@pytest.fixture(scope="session")
def unseen(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "unseen.txt"
    path.write_text(language(2000, 3))
    return path


@pytest.fixture(scope="session")
def relu_folder(tmp_path_factory):
    pytest.importorskip("transformers")
    return train_relu_model(tmp_path_factory.mktemp("relu"))


@pytest.fixture
def train(cli, text, tmp_path):  # noqa: F811
    """Train on a little text, and return what the command reports."""

    def train(model, max_kl, *flags, output=tmp_path / "sparse.gguf"):
        return cli.json("train", "-m", model, "--max-kl", max_kl, "-f", text, "-o", output, "-n", 512, "-t", 1, *flags)

    return train
