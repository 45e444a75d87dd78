"""System programs that tests need."""

import os
import shutil

import pytest


def require(program):
    if path := shutil.which(program):
        return path
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up(f"{program} is not installed")
