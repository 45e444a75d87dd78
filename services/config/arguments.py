"""Reading a command line, variables and a config file into the values that the user gave."""

import difflib
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import yaml

from outrider.checkpoint.files import read_text, user_path, without_nulls
from outrider.config import flags, foreign, values
from outrider.config.flags import Flag
from outrider.errors import UserError

CONFIG_VERSION = 1
VARIABLE_PREFIX = "OUTRIDER_"
_OTHER_VARIABLES = ("OUTRIDER_CPU_ISA",)

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Arguments:
    """Only what was given: defaults are applied by `resolve`."""

    given: Mapping[str, object]

    def __contains__(self, flag: Flag[Any]) -> bool:
        return flag.name in self.given

    def get(self, flag: Flag[T], default: T) -> T:
        return cast(T, self.given.get(flag.name, default))

    def without(self, unwanted: Iterable[Flag[Any]]) -> "Arguments":
        names = {flag.name for flag in unwanted}
        return Arguments({name: value for name, value in self.given.items() if name not in names})


@dataclass(frozen=True, slots=True)
class _Spelling:
    flag: Flag[Any]
    inverted: bool

    def read(self, value: str) -> object:
        try:
            result = self.flag.read(value)
        except ValueError as error:
            shown = "" if self.flag in flags.SECRETS else f" {value!r}"
            raise UserError(f"{self.flag.name}{shown}: {error}") from None
        return not result if self.inverted else result


def parse(
    words: Sequence[str], extra: Sequence[Flag[Any]] = (), variables: Mapping[str, str] = {}
) -> Arguments:
    """`extra` are a command's own flags, which must be spelt in full."""
    given: dict[str, Any] = {}
    for name, value in _read_words(words, {flag.name: _Spelling(flag, False) for flag in extra}):
        given[name] = given.get(name, {}) | value if isinstance(value, dict) else value
    given = _read_variables(variables) | given
    if path := given.get(flags.CONFIG.name):
        given = _read_config(user_path(str(path))) | given
    return Arguments(given)


def unknown_variables(variables: Mapping[str, str]) -> Iterator[str]:
    """A notice for each. They are not refused, since people keep their own under this prefix."""
    known = _known()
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
        if not _is_flag(word) or _look_up(re.split("[=.]", word)[0]).flag is not flag:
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
    words: Sequence[str], extra: Mapping[str, _Spelling]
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
        spelling = extra.get(_plain(name)) or _look_up(name)
        if not equals:
            value = _take_value(spelling.flag, queue)
        after_secret |= spelling.flag in (flags.API_KEY, flags.CLUSTER_KEY, flags.KEY_PASSWORD)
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
        yield flags.MODEL_PATH.name, _Spelling(flags.MODEL_PATH, False).read(models[0])


def with_variable(args: Arguments, flag: Flag[T], variable: str, default: T) -> T:
    """For a flag that another server has as a variable."""
    if flag in args or not (value := os.environ.get(variable, "").strip()):
        return args.get(flag, default)
    try:
        return flag.read(value)
    except ValueError as error:
        raise UserError(f"{variable} {value!r}: {error}") from None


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


def _plain(typed: str) -> str:
    return typed.lower().replace("_", "-")


def _known() -> dict[str, _Spelling | str]:
    """By name: an accepted flag, or why it is refused."""
    known: dict[str, _Spelling | str] = {
        name: reason for reason, names in foreign.REFUSED.items() for name in names.split()
    }
    for flag in foreign.accepted():
        known |= dict.fromkeys(flag.names.split(), _Spelling(flag, False))
        known |= dict.fromkeys(flag.opposites.split(), _Spelling(flag, True))
    return known


def _look_up(typed: str) -> _Spelling:
    """Underscores may stand for dashes, and any prefix that fits only one flag will do."""
    known, name = _known(), _plain(typed)
    fitting = [name] if name in known else [full for full in known if full.startswith(name)]
    if not fitting:
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "see outrider serve --help"
        raise UserError(f"unknown flag {typed!r}; {hint}")
    if len({known[full] for full in fitting}) > 1:
        raise UserError(f"{typed} is ambiguous: {', '.join(sorted(fitting)[:8])}")
    if isinstance(found := known[fitting[0]], str):
        raise UserError(f"{fitting[0]} is refused: {found}")
    return found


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
            yield variable, _plain(f"--{variable[len(VARIABLE_PREFIX) :]}"), value.strip()


def _read_variables(variables: Mapping[str, str]) -> dict[str, object]:
    known, given = _known(), dict[str, object]()
    for variable, name, value in _flag_variables(variables):
        if name in known:
            try:
                _read_value(name, value, given)
            except UserError as error:
                raise UserError(f"{variable}: {error}") from None
    return given


def _read_config(path: Path) -> dict[str, object]:
    # Scalars stay as typed, as on a command line: YAML would turn a model named 1.10 into 1.1.
    try:
        document = yaml.compose(read_text(path), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {_without_source(error)}") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} must map flag names to values, as in 'port: 8000'")
    given: dict[str, object] = {}
    for key, node in document.value:
        try:
            _read_entry(str(key.value).strip().lstrip("-"), node, given)
        except (UserError, yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(
                f"{path}, line {key.start_mark.line + 1}: {_without_source(error)}"
            ) from None
    return given


def _without_source(error: Exception) -> str:
    """YAML's own message quotes the line, which may hold a key."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        problem = re.sub(r" (['\"]).{12,}\1|(?<=alias) .*|(?<=tag) .*", "", error.problem or "")
        return f"{problem}, in line {mark.line + 1}, column {mark.column + 1}"
    return " ".join(str(error).split())


def _read_entry(name: str, node: yaml.Node, given: dict[str, object]) -> None:
    if node.tag.endswith(":null"):
        rest = (node.start_mark.buffer or "")[node.start_mark.pointer :].partition("\n")[0]
        if name.lower().endswith(("key", "password")) and not node.value and rest.strip(" \t\0"):
            raise UserError(f"YAML reads no value for {name}, which would leave it off; use quotes")
        return
    if isinstance(node, yaml.ScalarNode):
        value = str(node.value)
    else:
        value = json.dumps(yaml.safe_load(yaml.serialize(node)))
    if name.lower() == "version":
        if value != str(CONFIG_VERSION):
            raise UserError(
                f"version {value} is not one that this release reads ({CONFIG_VERSION})"
            )
        return
    if is_refused_and_off(f"--{name}", value):
        return
    if (flag := _look_up(f"--{name}").flag) is flags.CONFIG:
        raise UserError("a config file cannot name another")
    if isinstance(node, yaml.SequenceNode) and flag.takes != "several":
        raise UserError(f"{flag.name} takes one value, not a list")
    _read_value(f"--{name}", value, given)


def is_refused_and_off(name: str, value: str) -> bool:
    refused = " ".join(foreign.REFUSED.values()).split()
    return _plain(name) in refused and value.lower() in ("false", "no", "off")


def _read_value(name: str, value: str, given: dict[str, object]) -> None:
    if not is_refused_and_off(name, value):
        spelling = _look_up(name)
        result = spelling.read(value)
        if given.setdefault(spelling.flag.name, result) != result:
            raise UserError(f"{spelling.flag.name} is given twice, with different values")
