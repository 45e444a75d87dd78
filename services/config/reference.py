"""The flag reference, for `--help` and for docs/flags.md (`make docs` rewrites that page)."""

import textwrap
from typing import Any

from outrider.config import flags
from outrider.config.arguments import CONFIG_VERSION
from outrider.config.flags import Flag

_INTRODUCTION = f"""\
# Flags of `outrider serve`

<!-- Written by `make docs` from services/config/flags.py. -->

The first name is SGLang's where it has one; the others are aliases, mostly vLLM's. Any prefix that
fits one flag works (`--mem-fraction`), underscores may stand for dashes, and counts take a suffix:
`8k` is 8,000 and `8K` is 8,192.

`--config FILE` reads the same flags from YAML. The command line overrides the file, and a null
value counts as left out. `version` is the file format's, and may be left out for 1.

```yaml
version: {CONFIG_VERSION}
model-path: HuggingFaceTB/SmolLM2-135M-Instruct
port: 8000
disable-radix-cache: true
```
"""


def _quoted(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split())


def _described(flag: Flag[Any]) -> str:
    return f"{flag.help} Opposite: {_quoted(flag.opposites)}." if flag.opposites else flag.help


def markdown() -> str:
    lines = [_INTRODUCTION]
    for title, section in flags.SECTIONS.items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "| --- | --- | --- |"]
        lines += [f"| {_quoted(f.names)} | {f.default} | {_described(f)} |" for f in section]
        lines.append("")
    lines += ["## Accepted, with one log line", "", "| Flag | Here |", "| --- | --- |"]
    lines += [f"| {_quoted(flag.names)} | {flag.help} |" for flag in flags.EQUIVALENT]
    lines += [f"| `{name}=1` | {help} |" for name, help in flags.EQUIVALENT_VARIABLES.items()]
    lines += ["", "## Refused", "", "| Flags | Reason |", "| --- | --- |"]
    lines += [f"| {_quoted(names)} | {reason} |" for reason, names in flags.REFUSED.items()]
    return "\n".join(lines) + "\n"


def help_text() -> str:
    lines = ["usage: outrider serve [MODEL] [FLAG ...]"]
    sections = {
        **flags.SECTIONS,
        "Accepted for scripts written for other servers": flags.EQUIVALENT,
    }
    for title, section in sections.items():
        lines += ["", f"{title}:"]
        for flag in section:
            stated = flag.default and flag.takes != "nothing"
            default = f" Default: {flag.default}." if stated else ""
            description = (_described(flag) + default).replace("`", "")
            value = "" if flag.takes == "nothing" else " VALUE"
            lines.append(f"  {', '.join(flag.names.split())}{value}")
            lines += textwrap.wrap(
                description, 96, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
