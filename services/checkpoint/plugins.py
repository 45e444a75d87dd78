"""Finding the package, if any, that supplies an architecture. docs/plugins.md is the contract."""

import importlib.metadata
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from outrider.checkpoint.families import Reader
from outrider.checkpoint.spec import read_built_in
from outrider.errors import UserError

ENTRY_POINT_GROUP = "outrider.models"


@dataclass(frozen=True, slots=True)
class Family:
    """`build(scope, spec)` makes the model, and `read(config)` makes the spec."""

    build: Callable[..., Any]
    read: Reader = read_built_in


def find_plugin(architecture: str, package: str) -> str:
    """The module whose `FAMILIES` has this architecture, or "" for the built-in one.

    An entry point is named after its architecture, so the others' packages are not imported.
    """
    if package and architecture in families_of(package):
        return package
    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP, name=architecture)
    modules = sorted({entry.value for entry in entries})
    if len(modules) > 1:
        raise UserError(
            f"{' and '.join(modules)} both supply {architecture}; "
            "choose one with --external-model-package"
        )
    if modules and architecture not in families_of(modules[0]):
        raise UserError(f"the model plug-in {modules[0]} lacks {architecture} in its FAMILIES")
    return modules[0] if modules else ""


def families_of(module: str) -> Mapping[str, Family]:
    try:
        families = getattr(pkgutil.resolve_name(module), "FAMILIES", None)
    except Exception as error:  # It is other people's code.
        raise UserError(
            f"cannot import the model plug-in {module}: {type(error).__name__}: {error}"
        ) from None
    if not isinstance(families, Mapping) or not all(
        isinstance(family, Family) for family in families.values()
    ):
        raise UserError(
            f"the model plug-in {module} needs FAMILIES, a dict from architecture names to "
            "outrider.plugin.Family; a package written for SGLang's own classes must be ported"
        )
    return families
