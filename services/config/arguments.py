"""The values that the user gave: on the command line, over variables, over a config file."""

import difflib
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

from outrider.checkpoint.files import user_path, without_nulls
from outrider.config import flags, foreign, values
from outrider.config.config_file import read_config
from outrider.config.flag import Flag, OptionalFlag
from outrider.config.spellings import Spelling, known_names, look_up_prefix, normalised, read_into
from outrider.errors import UserError

VARIABLE_PREFIX = "OUTRIDER_"
_OTHER_VARIABLES = "OUTRIDER_CPU_ISA", "OUTRIDER_TUNED_CONFIG_FOLDER"

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Arguments:
    """What was given. `args[flag]` is that value, or the default in the flag's definition."""

    given: Mapping[str, object]

    def __contains__(self, flag: Flag[Any]) -> bool:
        return flag.name in self.given

    def __getitem__(self, flag: Flag[T]) -> T:
        return cast(T, self.given.get(flag.name, flag.default))

    @overload
    def get(self, flag: OptionalFlag[T], derived: T) -> T: ...
    @overload
    def get(self, flag: Flag[T], derived: T) -> T: ...
    def get(self, flag: Flag[Any], derived: T) -> T:
        """Returns an optional flag's value, or else the one that the caller has derived."""
        return derived if (value := self.given.get(flag.name)) is None else cast(T, value)

    def without(self, unwanted: Iterable[Flag[Any]]) -> "Arguments":
        names = {flag.name for flag in unwanted}
        return Arguments({name: value for name, value in self.given.items() if name not in names})


def parse(
    words: Sequence[str], extra: Sequence[Flag[Any]] = (), variables: Mapping[str, str] = {}
) -> Arguments:
    """`extra` are a command's own flags, which must be spelt in full."""
    given: dict[str, Any] = {}
    for name, value in _read_words(words, {flag.name: Spelling(flag, False) for flag in extra}):
        given[name] = given.get(name, {}) | value if isinstance(value, dict) else value
    given = _read_variables(variables) | given
    if path := given.get(flags.CONFIG.name):
        given = read_config(user_path(str(path))) | given
    return Arguments(given)


def unknown_variables(variables: Mapping[str, str]) -> Iterator[str]:
    """A notice for each. They are not refused, since people keep their own under this prefix."""
    known = known_names()
    for variable, name, _ in _flag_variables(variables):
        if name not in known:
            nearest = [variable_for(each) for each in difflib.get_close_matches(name, known, n=1)]
            hint = "".join(f"; did you mean {each}?" for each in nearest)
            yield f"{variable} changes nothing: it names no flag{hint or '.'}"


def without_flag_variables(variables: Mapping[str, str]) -> dict[str, str]:
    ours = {variable for variable, *_ in _flag_variables(variables)}
    return {variable: value for variable, value in variables.items() if variable not in ours}


def without_words_of(flag: Flag[Any], words: Sequence[str]) -> list[str]:
    """For words that `parse` accepts, and a flag that takes one value."""
    others, queue = [], deque(words)
    while queue:
        word = queue.popleft()
        if not _is_flag(word) or look_up_prefix(re.split("[=.]", word)[0]).flag is not flag:
            others.append(word)
        elif "=" not in word:
            queue.popleft()
    return others


def with_object(
    args: Arguments, holder: Flag[Any], fields: dict[str, Any], keys: Mapping[str, Flag[Any]]
) -> Arguments:
    """Takes the fields of one of vLLM's JSON flags as the flags that they stand for."""
    merged = dict(args.given)
    for key, value in without_nulls(fields).items():
        if (flag := keys.get(values.name(key) if key.strip() else key)) is None:
            raise UserError(f"{holder.name}: {key!r} is not supported, only {', '.join(keys)}")
        try:
            read = flag.read(str(value))
        except ValueError as error:
            raise UserError(f"{holder.name}: {key} {value!r}: {error}") from None
        if merged.setdefault(flag.name, read) != read:
            raise UserError(f"{holder.name}: {key} contradicts {flag.name}")
    return Arguments(merged)


def _read_words(
    words: Sequence[str], extra: Mapping[str, Spelling]
) -> Iterator[tuple[str, object]]:
    queue = deque(words)
    models: list[str] = []
    after_secret = False
    while queue:
        word = queue.popleft()
        if not _is_flag(word):
            models.append(word)
            continue
        name, equals, value = word.partition("=")
        name, dot, key = name.partition(".")  # vLLM sets one key of a JSON object so.
        spelling = extra.get(normalised(name)) or look_up_prefix(name)
        if not equals:
            value = _take_value(spelling.flag, queue)
        after_secret |= spelling.flag in flags.SECRETS and spelling.flag is not flags.PREFILL_URL
        if dot:
            value = _one_key(spelling.flag, key, value)
        if spelling.flag is flags.MODEL_PATH:
            models.append(value)
        else:
            yield spelling.flag.name, spelling.read(value)
    if len(set(models)) > 1 and after_secret:
        raise UserError("unexpected argument: there can be one model, and one value for each key")
    if len(set(models)) > 1:
        raise UserError(f"unexpected argument {models[1]!r}: the model is already {models[0]!r}")
    if models:
        yield flags.MODEL_PATH.name, Spelling(flags.MODEL_PATH, False).read(models[0])


def with_variable(args: Arguments, flag: Flag[T]) -> T:
    """For a flag that another server has as a variable."""
    if flag in args or not (value := os.environ.get(flag.variable or "", "").strip()):
        return args[flag]
    try:
        return flag.read(value)
    except ValueError as error:
        raise UserError(f"{flag.variable} {value!r}: {error}") from None


def _one_key(flag: Flag[Any], key: str, value: str) -> str:
    if flag.read is not values.json_object or "." in key:
        raise UserError(f"{flag.name}.{key}: only a top-level key of a JSON object can be set so")
    try:
        return json.dumps({key: json.loads(value)})
    except ValueError:
        return json.dumps({key: value})


def _is_flag(word: str) -> bool:
    return bool(re.match(r"--|-[a-zA-Z]", word))


def _take_value(flag: Flag[Any], queue: deque[str]) -> str:
    if flag.takes == "nothing":
        return "true"
    if not queue or _is_flag(queue[0]):
        raise UserError(f"{flag.name} needs a value")
    parts = [queue.popleft()]
    while flag.takes == "several" and queue and (queue[0].isdigit() or "://" in queue[0]):
        parts.append(queue.popleft())
    return " ".join(parts)


def variable_for(flag_name: str) -> str:
    return VARIABLE_PREFIX + flag_name.lstrip("-").upper().replace("-", "_")


def _flag_variables(variables: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    """Each with its flag's name and its value. An empty one is unset, as compose files need."""
    for variable, flag in foreign.FLAG_VARIABLES.items():
        if value := variables.get(variable, "").strip():
            yield variable, flag.name, value
    for variable, value in sorted(variables.items()):
        # Kubernetes sets these for a Service whose name starts with "outrider".
        linked = re.search(r"_SERVICE_(HOST|PORT)|_PORT_\d|_PORT=tcp://", f"{variable}={value}")
        ours = variable.upper().startswith(VARIABLE_PREFIX) and variable not in _OTHER_VARIABLES
        if ours and value.strip() and not linked:
            yield variable, normalised(f"--{variable[len(VARIABLE_PREFIX) :]}"), value.strip()


def _read_variables(variables: Mapping[str, str]) -> dict[str, object]:
    known, given = known_names(), dict[str, object]()
    for variable, name, value in _flag_variables(variables):
        if name in known:
            try:
                read_into(name, value, given)
            except UserError as error:
                raise UserError(f"{variable}: {error}") from None
    return given
