"""How each family of models writes a tool call, and reading such calls back."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hybrid.text.template import Json


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Dialect:
    layout: Literal["object", "list", "named", "xml", "harmony"]
    opener: str = ""  # without one, a call is the whole reply
    closer: str = ""
    arguments_key: str = "arguments"
    with_id: bool = False
    alias: str = ""  # what the model often writes instead of the opener

    @property
    def openers(self) -> list[str]:
        return [marker for marker in (self.opener, self.alias) if marker]


HERMES = Dialect("object", "<tool_call>", "</tool_call>")
HARMONY = Dialect("harmony")
# The first whose signs are all in a template is that template's.
_SIGNS = (
    (("<|channel|>", "<|message|>"), HARMONY),
    (("<tool_call>", "<function=", "<parameter="), Dialect("xml", "<tool_call>", "</tool_call>")),
    (("<tool_call>",), HERMES),
    (("<|tool_call|>",), Dialect("list", "<|tool_call|>", alias="<tool_call>")),
    (("[TOOL_CALLS]", "[CALL_ID]"), Dialect("named", "[TOOL_CALLS]", with_id=True)),
    (("[TOOL_CALLS]", "[ARGS]"), Dialect("named", "[TOOL_CALLS]")),
    (("[TOOL_CALLS]",), Dialect("list", "[TOOL_CALLS]")),
    (("<|start_header_id|>", "ipython"), Dialect("object", arguments_key="parameters")),
)


def find_dialect(template: str) -> Dialect | None:
    return next((dialect for signs, dialect in _SIGNS if all(sign in template for sign in signs)), None)


def write_calls(dialect: Dialect, calls: list[Json]) -> str:
    """For a template that leaves earlier calls out. `calls` have a name and arguments."""
    if dialect.layout == "list":
        return dialect.opener + json.dumps(calls, ensure_ascii=False)
    return "\n".join(f"{HERMES.opener}\n{json.dumps(call, ensure_ascii=False)}\n{HERMES.closer}" for call in calls)


def read_calls(dialect: Dialect, text: str, schemas: dict[str, Json]) -> tuple[list[Call], str]:
    """The whole calls to known tools that `text` starts with, and the rest of it."""
    calls: list[Call] = []
    opener = re.compile(r"[\s;]*(?:" + "|".join(map(re.escape, dialect.openers)) + r")\s*")
    while match := opener.match(text):
        try:
            found, rest = _read_one(dialect, text[match.end() :], schemas)
            calls += [checked_call(name, arguments, schemas) for name, arguments in found]
        except (ValueError, RecursionError):
            break
        text = rest.lstrip().removeprefix(HERMES.closer)
    return calls, text.strip() if calls else text


def checked_call(name: Any, arguments: Any, schemas: dict[str, Json]) -> Call:
    """Raises ValueError if it is no call to one of these tools."""
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and name in schemas and isinstance(arguments, dict)):
        raise ValueError(name)
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return Call(name, text.encode(errors="backslashreplace").decode())  # a lone surrogate stays an escape


def _read_one(dialect: Dialect, text: str, schemas: dict[str, Json]) -> tuple[list[tuple[Any, Any]], str]:
    if dialect.layout == "xml":
        if not (match := re.match(r"<function=([^>\n]+)>(.*?)</function>", text, re.DOTALL)):
            raise ValueError(text)
        return [(match[1], dict(_xml_arguments(match[2], schemas.get(match[1], {}))))], text[match.end() :]
    if dialect.layout == "named":
        if not (match := re.match(r"([^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*", text)):
            raise ValueError(text)
        arguments, end = json.JSONDecoder().raw_decode(text, match.end())
        return [(match[1], arguments)], text[end:]
    value, end = json.JSONDecoder().raw_decode(text)
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        raise ValueError(text)
    return [(item.get("name"), item.get("arguments", item.get("parameters", {}))) for item in items], text[end:]


def _xml_arguments(text: str, schema: Json) -> Iterator[tuple[str, Any]]:
    """Strings are written bare, so only the schema can tell "1" from 1."""
    for name, value in re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", text, re.DOTALL):
        try:
            yield name, value if properties(schema).get(name, {}).get("type") == "string" else json.loads(value)
        except ValueError:
            yield name, value


def properties(schema: Json) -> dict[str, Json]:
    found = schema.get("properties")
    return {key: item if isinstance(item, dict) else {} for key, item in found.items()} if type(found) is dict else {}
