"""Real models for the tests that need them."""

from pathlib import Path

import pytest

PATTERNS = ["*.json", "*.safetensors", "*.model", "*.jinja", "merges.txt"]


def snapshot(repo_id):
    """The folder of a model from the Hugging Face hub. Skips the test if the model cannot be had."""
    from huggingface_hub import snapshot_download

    reason = "it has no safetensors"
    for offline in (True, False):
        try:
            folder = Path(
                snapshot_download(repo_id, allow_patterns=PATTERNS, ignore_patterns="*/*", local_files_only=offline)
            )
        except Exception as error:  # the library lets those of its HTTP client through
            reason = type(error).__name__
            continue
        if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
            return folder
    pytest.skip(f"{repo_id} cannot be downloaded: {reason}")
