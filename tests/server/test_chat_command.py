"""`hybrid chat`."""

import signal

import pytest

from tests.server.conftest import PATIENCE

COUNTING = "one two three four five six seven\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_chat_says_what_the_server_says_to_its_history(cli, noisy, files, encoding):
    typed = "one\\\r\ntwo\r\n\r\nthe cat\r\n/clear\r\nsix\r\n/exit\r\nseven\r\n".encode(encoding)
    done = cli("chat", "-m", files.chat, "-sys", "the dog", "-n", 9, "-s", 5, "-t", 1, stdin=typed)
    expected = ""
    for texts in (["one\ntwo", "the cat"], ["six"]):
        messages = [{"role": "system", "content": "the dog"}]
        for text in texts:
            messages.append({"role": "user", "content": text})
            messages.append(
                noisy.ask("/v1/chat/completions", messages=messages, seed=5, max_tokens=9)["choices"][0]["message"]
            )
            expected += messages[-1]["content"] + "\n"
    assert (done.returncode, done.stdout) == (0, expected)


def test_a_long_chat_drops_its_oldest_turns_and_says_so(cli, files):
    done = cli("chat", "-m", files.scripted, "--temp", 0, "-t", 1, stdin=b"cat\n" * 8)
    assert done.stdout == COUNTING * 8 and "oldest" in done.stderr
    assert "256" in cli.error("chat", "-m", files.scripted, "-t", 1, stdin=b"cat " * 300)


def test_ctrl_c_stops_the_reply_and_not_the_chat(start, files, tmp_path):
    (tmp_path / "last.jinja").write_text("{{ messages[-1].content }}")
    process = start(
        "chat", "-m", files.scripted, "--temp", 0, "-c", 60000, "--chat-template-file", tmp_path / "last.jinja"
    )
    process.stdin.write(b"the\n")
    assert process.stdout.read(3) == b"dog"
    process.send_signal(signal.SIGINT)
    assert len(process.stdout.readline()) < 200_000
    output, errors = process.communicate(b"five\n", PATIENCE)
    assert (output, process.returncode) == (b"six seven\n", 0) and b"is full" not in errors
