"""The flag reference, for `--help` and for docs/flags.md (`make docs` rewrites that page)."""

import textwrap
from typing import Any

from outrider.config import flags, foreign
from outrider.config.config_file import CONFIG_VERSION
from outrider.config.flags import Flag
from outrider.config.roles import reader_of

_INTRODUCTION = f"""\
# Flags of `outrider serve`

<!-- Written by `make docs` from services/config/flags.py and foreign.py. -->

The first name is SGLang's where it has one; the others are aliases, mostly vLLM's. Underscores may
stand for dashes, and counts take a suffix: `8k` is 8,000 and `8K` is 8,192. On a command line, a
flag with two dashes may be cut to any prefix that fits no other (`--mem-fraction`). Short flags,
YAML keys, variables and `Engine` keywords need a full name.

Each flag is also a variable, under any of its full names: `OUTRIDER_PAGE_SIZE=64`. An empty one
counts as unset. `--config FILE` reads flags from YAML, where a null value counts as left out. The
command line overrides variables, which override the file. `version` is the file format's, and may
be left out for 1.

"Read by" is the service that needs the flag when [each is started alone](deployment.md).

```yaml
version: {CONFIG_VERSION}
model-path: HuggingFaceTB/SmolLM2-135M-Instruct
port: 8000
disable-radix-cache: true
```
"""


_VARIABLES = "Each flag is also a variable, such as OUTRIDER_LOG_LEVEL=debug."


def _quoted(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split())


def _described(flag: Flag[Any]) -> str:
    return f"{flag.help} Opposite: {_quoted(flag.opposites)}." if flag.opposites else flag.help


def markdown() -> str:
    lines = [_INTRODUCTION]
    for title, section in flags.SECTIONS.items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning | Read by |", "| --- " * 4 + "|"]
        lines += [
            f"| {_quoted(f.names)} | {f.default_help} | {_described(f)} | {reader_of(f)} |"
            for f in section
        ]
        lines.append("")
    lines += ["## Accepted, with one log line", "", "| Flag | Here |", "| --- | --- |"]
    lines += [f"| {_quoted(flag.names)} | {flag.help} |" for flag in foreign.EQUIVALENT]
    lines += [f"| `{name}=1` | {help} |" for name, help in foreign.EQUIVALENT_VARIABLES.items()]
    lines.append(f"| {_quoted(' '.join(foreign.ADDRESS_VARIABLES))} | {foreign.OWN_ADDRESS} |")
    lines += ["", "## Refused", "", "| Flags | Reason |", "| --- | --- |"]
    lines += [f"| {_quoted(names)} | {reason} |" for reason, names in foreign.REFUSED.items()]
    return "\n".join(lines) + "\n"


def help_text(command: str = "serve") -> str:
    """Of `serve`, or of one service."""
    model = " [MODEL]" * (command in ("serve", "worker"))
    lines = [f"usage: outrider {command}{model} [FLAG ...]", "", _VARIABLES]
    sections = {
        **flags.SECTIONS,
        "Accepted for scripts written for other servers": foreign.EQUIVALENT,
    }
    for title, section in sections.items():
        own = [
            flag for flag in section if command == "serve" or reader_of(flag) in (command, "all")
        ]
        lines += ["", f"{title}:"] if own else []
        for flag in own:
            stated = flag.default_help and flag.takes != "nothing"
            default = f" Default: {flag.default_help}." if stated else ""
            description = (_described(flag) + default).replace("`", "")
            value = "" if flag.takes == "nothing" else " VALUE"
            lines.append(f"  {', '.join(flag.names.split())}{value}")
            lines += textwrap.wrap(
                description, 96, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
