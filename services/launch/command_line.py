"""A launcher's flags, with the key's password kept out of the list of processes."""

import os
import sys
from collections.abc import Sequence

from outrider.config import flags
from outrider.config.arguments import Arguments, parse, variable_for, without_words_of


def read_command_line(words: Sequence[str]) -> Arguments:
    """If they hold the password, this process starts again with it in a variable."""
    args = parse(words, variables=os.environ)
    others = without_words_of(flags.KEY_PASSWORD, words)
    if len(others) < len(words) and sys.orig_argv[-len(words) :] == list(words):
        password = {variable_for(flags.KEY_PASSWORD.name): args.get(flags.KEY_PASSWORD, "")}
        command = [sys.executable, *sys.orig_argv[1 : -len(words)], *others]
        os.execve(sys.executable, command, os.environ | password)
    return args
