"""Prompts and calibration text, however an editor or a shell saved them."""

import codecs
import re
from pathlib import Path

from hybrid.errors import HybridError

MAX_TEXT_BYTES = 64 << 20
"""Read a pipe with `read(MAX_TEXT_BYTES + 1)`, so that an endless one is refused too."""

_MARKS = {  # UTF-32 comes first, because its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_SAMPLE = 1 << 16  # how much is read to tell the encoding
_CONTROL = re.compile("[\x00-\x06\x0e-\x1a\x1c-\x1f]")  # logs may hold bells, backspaces and colour codes
_IMPLAUSIBLE = re.compile(f"{_CONTROL.pattern}|[\ue000-\uf8ff\ufffe\uffff]")
_ESCAPE = re.compile(rb"""\\(x[0-9a-fA-F]{2}|[nrt'"\\])""")
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def read_text(path: Path) -> str:
    """The text of a file or named pipe, as `decode_text` gives it."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except FileNotFoundError:
        raise HybridError(f"{path}: no such file. Check the path.") from None
    except OSError as error:
        raise HybridError(f"{path}: {error.strerror}. Give a text file that you can read.") from None
    return decode_text(data, str(path))


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text with no byte-order mark and with LF line ends. Errors cite `name`."""
    if len(data) > MAX_TEXT_BYTES:
        raise HybridError(f"{name}: larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for text. Give a part of it.")
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    encoding = encoding or _unmarked_encoding(data[:_SAMPLE])
    binary = HybridError(f"{name}: holds binary data, not text. Give a plain text file, saved as UTF-8.")
    if encoding is None:
        raise binary
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise HybridError(
            f"{name}: line {line} is not valid {encoding} (byte 0x{data[error.start]:02X} at offset {error.start}). "
            "Save the text as UTF-8."
        ) from None
    if "\0" in text:
        raise binary
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unmarked_encoding(sample: bytes) -> str | None:
    """The encoding of text with no byte-order mark, or None for what does not look like text."""
    controls = _CONTROL.findall(sample.decode("latin-1"))
    zeros = controls.count("\0")
    if not zeros and len(controls) <= max(1, len(sample) // 16):
        return "UTF-8"
    devanagari = 3 * sample.count(b"\t") > len(sample)  # in UTF-16, every other byte of it is a tab
    if zeros == len(controls) and 8 * zeros < len(sample) and not devanagari and _decoded(sample, "UTF-8"):
        return None  # UTF-8 with a stray zero, which UTF-16 would read as Chinese
    # Almost any bytes are valid UTF-16 in both byte orders. The right one has the spaces and the ASCII.
    evidence = {}
    for encoding in ("UTF-32-LE", "UTF-32-BE", "UTF-16-LE", "UTF-16-BE"):
        text = _decoded(sample, encoding)
        if text and "\0" not in text and len(_IMPLAUSIBLE.findall(text)) <= len(text) // 100:
            if encoding.startswith("UTF-32"):
                return encoding
            evidence[encoding] = (sum(map(text.count, " \r\n")), len(text.encode("ascii", "ignore")))
    best = [encoding for encoding, found in evidence.items() if found == max(evidence.values()) and any(found)]
    return best[0] if len(best) == 1 else None


def _decoded(sample: bytes, encoding: str) -> str | None:
    """The sample may end inside a character."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeDecodeError:
        return None


def unescape(text: str) -> str:
    r"""Expand \n, \r, \t, \', \", \\ and \xNN (a byte of UTF-8), as llama.cpp's `-e` does. Others stay."""

    def expand(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code[1:], 16)]) if code.startswith(b"x") else _ESCAPED.get(code, code)

    try:
        data = text.encode()
    except UnicodeError:  # how Python passes on an argument's stray bytes
        raise HybridError(
            "The text is not valid UTF-8. Set the terminal to UTF-8, or give the text in a file."
        ) from None
    try:
        return _ESCAPE.sub(expand, data).decode()
    except UnicodeError:
        raise HybridError(
            r"The text is not valid UTF-8 once its escapes are expanded. Write each \xNN of a character "
            r"(é is \xC3\xA9), or \\ for a backslash."
        ) from None
