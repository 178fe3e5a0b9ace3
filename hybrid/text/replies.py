"""A reply as it streams, taken apart into reasoning, content and tool calls."""

import re
from dataclasses import dataclass, field

from hybrid.text.template import Json
from hybrid.text.tool_calls import Call, Dialect, checked_call, read_calls


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyReader:
    """However the text is cut into chunks, the parts join to the same whole. Calls come last, and complete."""

    def __init__(
        self, thought: tuple[str, str] | None, thinking: bool, dialect: Dialect, schemas: dict[str, Json]
    ) -> None:
        """`thought` is the markers around reasoning, and `thinking` says that the prompt has opened it."""
        self._opener, self._closer = thought or ("", "")
        self._dialect, self._schemas = dialect, schemas
        self._state = "reasoning" if thinking else "start" if thought else "content"
        self._held, self._trim, self._has_content = "", thinking, False

    def push(self, text: str, last: bool = False) -> Parts:
        parts = Parts()
        self._held += text
        if self._state == "start":
            begun = self._held.lstrip()
            if begun.startswith(self._opener):
                self._state, self._held, self._trim = "reasoning", begun.removeprefix(self._opener), True
            elif last or not self._opener.startswith(begun):
                self._state = "content"
        if self._state == "reasoning":
            parts.reasoning, closed = self._until([self._closer], last)
            if closed:
                self._state, self._held, self._trim = "content", self._held.lstrip().removeprefix(self._closer), True
        if self._state == "content":
            parts.content = self._content(last)
        if self._state == "calls" and last:
            parts.calls, rest = read_calls(self._dialect, self._held, self._schemas)
            parts.content += rest
        return parts

    def _content(self, last: bool) -> str:
        if self._schemas and not self._dialect.opener and not self._has_content:
            if self._held.lstrip().startswith("{"):
                self._state = "calls"
            if self._state == "calls" or not (self._held.strip() or last):
                return ""
        text, called = self._until(self._dialect.openers if self._schemas else [], last)
        self._state, self._has_content = "calls" if called else "content", True
        return text

    def _until(self, markers: list[str], last: bool) -> tuple[str, bool]:
        """Take the text that is sure to come before a marker and the space in front of it. Is one there?"""
        text = self._held.lstrip() if self._trim else self._held
        self._trim = self._trim and not text
        if found := [text.index(marker) for marker in markers if marker in text]:
            sure = text[: min(found)].rstrip()
        elif last or not markers:
            sure = text
        else:
            sure = min(_before_partial(text, marker) for marker in markers).rstrip()
        self._held = text[len(sure) :]
        return sure, bool(found)


class HarmonyReader:
    """gpt-oss writes several messages, each with a header that names its channel and perhaps a tool."""

    def __init__(self, schemas: dict[str, Json]) -> None:
        self._schemas, self._held = schemas, ""
        self._header: str | None = None
        self._calls: list[Call] = []

    def push(self, text: str, last: bool = False) -> Parts:
        parts = Parts()
        self._held += text
        while self._header is not None or "<|message|>" in self._held:
            if self._header is None:
                self._header, _, self._held = self._held.partition("<|message|>")
            body, ended, rest = self._held.partition("<|end|>")
            tool = re.search(r"to=(?:functions\.)?([^\s<]+)", self._header)
            if not (ended or last):
                body = "" if tool else _before_partial(body, "<|end|>")
                rest = self._held[len(body) :]
            elif tool:
                try:
                    self._calls.append(checked_call(tool[1], body, self._schemas))
                    body = ""
                except (ValueError, RecursionError):
                    pass  # then it is shown as it was written
            if "<|channel|>analysis" in self._header:
                parts.reasoning += body
            else:
                parts.content += body
            self._held = rest
            if not ended:
                break
            self._header = None
        if last:
            parts.calls = self._calls
            parts.content += "" if "<|" in self._held else self._held  # a reply with no header at all
        return parts


def _before_partial(text: str, marker: str) -> str:
    """The text without an end that may be the start of the marker."""
    size = next((n for n in range(len(marker) - 1, 0, -1) if text.endswith(marker[:n])), 0)
    return text[: len(text) - size]
