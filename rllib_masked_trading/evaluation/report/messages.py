"""A summary's warnings and notes, as a reader gets them: each once, and those that matter first."""

import re

from rllib_masked_trading.evaluation.wording import Summary

MARK = "warning: "  # in a note that bears on the result
# Of an absolute path. A folder's name may hold spaces; the folder of a glob stays.
_FOLDER = r"(?:(?!\.\w+ )[^/\\\n:;])+(?<! )[/\\]"
_FOLDERS = re.compile(
    rf"""(?<![^\s'"(\[])(?:(?:~|[A-Za-z]:)[/\\]|(?:file://)?/{_FOLDER})(?:{_FOLDER})*"""
    r"(?=[^\s:,])(?![^/\\\s]*\*)"
)


def warnings(summary: Summary) -> list[str]:
    """Those about the data come first, as they put all else in doubt. One that several files share
    names them together, and one that the verdict gives is not repeated."""
    judged = tuple(f"the column {name!r} " for name in summary.get("suspect_columns", ()))
    sources: dict[str, list[str]] = {}
    for note in summary.get("notes", ()):
        source, marked, text = note.partition(MARK)
        if marked and not text.startswith(judged):
            sources.setdefault(text, []).append(source.removesuffix(": "))
    found = [_sentence(", ".join(filter(None, own)), text) for text, own in sources.items()]
    return list(dict.fromkeys([*found, *summary["warnings"]]))


def notes(summary: Summary) -> list[str]:
    return list(dict.fromkeys(note for note in summary["notes"] if MARK not in note))


def without_folders(text: str) -> str:
    """A page is sent to others, to whom this machine's folders mean nothing."""
    return _FOLDERS.sub("", text)


def _sentence(source: str, text: str) -> str:
    text = f"{source}: {text}" if source else text[0].upper() + text[1:]
    return text + "." * (text[-1] not in ".?")
