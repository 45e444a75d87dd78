"""From a name as it was typed, on a command line or elsewhere, to its flag."""

import difflib
from dataclasses import dataclass
from typing import Any

from outrider.config import flags, foreign
from outrider.config.flags import Flag
from outrider.errors import UserError


@dataclass(frozen=True, slots=True)
class Spelling:
    flag: Flag[Any]
    inverted: bool

    def read(self, value: str) -> object:
        try:
            result = self.flag.read(value)
        except ValueError as error:
            shown = "" if self.flag in flags.SECRETS else f" {value!r}"
            raise UserError(f"{self.flag.name}{shown}: {error}") from None
        return not result if self.inverted else result


def normalised(typed: str) -> str:
    return typed.lower().replace("_", "-")


def known_names() -> dict[str, Spelling | str]:
    """By name: an accepted flag, or why it is refused."""
    known: dict[str, Spelling | str] = {
        name: reason for reason, names in foreign.REFUSED.items() for name in names.split()
    }
    for flag in foreign.accepted():
        known |= dict.fromkeys(flag.names.split(), Spelling(flag, False))
        known |= dict.fromkeys(flag.opposites.split(), Spelling(flag, True))
    return known


def look_up(typed: str) -> Spelling:
    """Returns the flag that has this full name. Underscores may stand for dashes."""
    known, name = known_names(), normalised(typed)
    if name not in known:
        longer = sorted(full for full in known if full.startswith(name))[:8]
        nearest = longer or difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {' or '.join(nearest)}?" if nearest else "see outrider serve --help"
        raise UserError(f"unknown flag {typed!r}; {hint}")
    if isinstance(found := known[name], str):
        raise UserError(f"{name} is refused: {found}")
    return found


def look_up_prefix(typed: str) -> Spelling:
    """Returns the flag for a word of a command line, where a long flag may be cut short."""
    known, name = known_names(), normalised(typed)
    if name in known or not name.startswith("--"):
        return look_up(typed)
    fitting = sorted(full for full in known if full.startswith(name))
    if len({known[full] for full in fitting}) > 1:
        raise UserError(f"{typed} is ambiguous: {', '.join(fitting[:8])}")
    return look_up(fitting[0] if fitting else typed)


def is_refused_and_off(name: str, value: str) -> bool:
    refused = " ".join(foreign.REFUSED.values()).split()
    return normalised(name) in refused and value.lower() in ("false", "no", "off")


def read_into(name: str, value: str, given: dict[str, object]) -> None:
    if not is_refused_and_off(name, value):
        spelling = look_up(name)
        result = spelling.read(value)
        if given.setdefault(spelling.flag.name, result) != result:
            raise UserError(f"{spelling.flag.name} is given twice, with different values")
