"""Escaping of the characters in users' text that an output cannot display."""

import re

# C0 and C1 controls, bidirectional overrides, and the code points that XML forbids.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_character(character: str) -> str:
    r"""Return the Python escape sequence for `character`, such as \x1b or \u653b."""
    return character.encode("unicode_escape").decode()


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, including newlines, with its escape sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: escape_character(match[0]), text)


def escape_lines(text: str) -> str:
    """Apply `escape_control_characters` to each line of `text`, and keep the newlines."""
    return "\n".join(map(escape_control_characters, text.split("\n")))
