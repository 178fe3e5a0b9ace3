"""llama.cpp's way of spelling flags, on top of Typer's."""

import re
from typing import Any

from typer.core import TyperCommand

from hybrid.errors import HybridError


class Command(TyperCommand):
    """Takes `_` for `-` in long flags, and never reads an unknown `-mlock` as `-m lock`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            flag: not getattr(parameter, "is_flag", False)
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        kept, rest = [], list(args)
        while rest and rest[0] != "--":
            word = rest.pop(0)
            flag, equals, value = word.partition("=")
            flag = flag.replace("_", "-") if flag.startswith("--") else flag
            if flag.startswith("-") and flag in takes_value:
                kept.append(flag + equals + value)
                if takes_value[flag] and not equals and rest:
                    kept.append(rest.pop(0))
            elif self.take_foreign(flag, [value] if equals else rest):
                continue
            elif re.match("-[A-Za-z]{2}", flag):
                raise HybridError(f"There is no flag {flag:.40}. `{ctx.command_path} --help` lists them.")
            else:
                kept.append(word)
        return super().parse_args(ctx, kept + rest)

    def take_foreign(self, flag: str, following: list[str]) -> bool:
        """Deal with a flag of another program, and remove its value from `following`. False if it is none."""
        return False
