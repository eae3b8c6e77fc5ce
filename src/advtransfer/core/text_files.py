"""Reading of users' text files, whose encoding depends on the program that saved them."""

from pathlib import Path

from advtransfer.core.errors import InputError

# Only one code page is listed, because a few accented letters do not distinguish it from the others.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text_file(path: Path) -> tuple[str, str]:
    """Return the content of the file at `path`, and the name of its encoding."""
    import chardet

    content = path.read_bytes()
    result = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    encoding = result["encoding"] or "utf-8"
    try:
        return content.decode(encoding), encoding
    except UnicodeDecodeError:
        raise InputError(f"{path} is not a text file in a supported encoding. Save it as text in UTF-8.") from None


def is_unicode(encoding: str) -> bool:
    """Return whether `encoding` is Unicode or ASCII. Text in a code page may have been decoded incorrectly."""
    return encoding.lower().startswith(("ascii", "utf"))
