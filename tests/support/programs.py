"""System programs and rights that tests need."""

import os
import shutil

import pytest


def give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program):
    return shutil.which(program) or give_up(f"{program} is not installed")
