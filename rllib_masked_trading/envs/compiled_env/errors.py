"""What went wrong in a user's compiled env, at their own line and in plain words."""

import linecache
import os
import re
import traceback
from collections.abc import Sequence
from types import CodeType

from rllib_masked_trading.envs.compiled_env.draws import METHODS
from rllib_masked_trading.errors import MaskError, UserError

_ALLOWED = "Compiled code takes numbers, arrays, tuples, `math` and functions of yours"
_UNKNOWN = "`{0}` cannot be used here. " + _ALLOWED
_CONSTANT = "constants and globals cannot be changed; keep what changes in the state"
_DRAWS = f"`rng` draws one number at a time, by {', '.join(METHODS)}"
# What Numba says, and what that means. The first that fits is given.
_REASONS = {
    r"KeyError: '(\w+)'": "the state has no field `{0}`; declare it in self.state",
    r"(?:Untyped global name|AttributeError: module) '(?:user\.)?(\w+)'": _UNKNOWN,
    r"Cannot resolve (?:static_)?set(?:attr|item): \(?Record|setitem[^\n]*\n\s*>>> \w+\(Record": (
        "the state has no such field, or this value does not fit it; fill an array with [:]"
    ),
    r"attribute '(\w+)' of type Random|Random\.(\w+)|'(\w+)'\) for Random": _DRAWS,
    r"Unknown attribute '(\w+)' of type Module": _UNKNOWN,
    r"attribute '(?:append|pop|extend)' of type \w*Tuple": _CONSTANT,
    r"Unknown attribute '(\w+)' of type (\S+)": "a {1} has no `{0}` in compiled code",
    r"setitem\((?:readonly|UniTuple|Tuple)|Cannot modify readonly|STORE_GLOBAL": _CONSTANT,
    r"Cannot unify (.+?) and (.+?) for '(\w+)": "`{2}` is both {0} and {1}; give it one type",
    r"Can't unify return type": "every path through a function must return the same types",
    r"getitem\([^\n]*\bfloat\d+\)|setitem\([^\n]*?[CA]\), float\d+,|array index type float": (
        "an index must be a whole number; use // or int()"
    ),
    r"imprecise type": "an empty list or dict has no type; keep an array in the state",
    r"compiler re-entrant": "a function cannot call itself; use a loop",
    r"format spec in f-strings": "an f-string cannot format a number; print the number itself",
    r"IMPORT_NAME": "put the import at the top of the file",
    r"NRT required": (
        "a GPU cannot make a new array, list or string; keep scratch arrays in the state"
    ),
    r">>> (?:static_)?(\w+)\((.*)\)": "there is no compiled `{0}` of ({1}). " + _ALLOWED,
}
_RETURN = "`advance` must return (reward, terminated): a number and a flag"
_NOISE = re.compile(r"Failed in |Internal error|During:|Rejected as")


def cannot_compile(file: str, line: int, reason: str) -> UserError:
    return UserError(f"the env does not compile: {_place(file, line)}\n{reason}")


def is_compile_error(error: Exception) -> bool:
    calls = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "_compile_for_args" for frame, _ in calls)


def compile_error(error: Exception, codes: Sequence[CodeType], advance: CodeType) -> UserError:
    """Numba's message nests the calls that led to the fault, and the innermost line comes first."""
    text = re.sub(r"\x1b\[\d*m", "", f"{type(error).__name__}: {error}")
    files = {os.path.basename(code.co_filename): code.co_filename for code in codes}
    # A fault that Numba did not expect has no line in its message, but the compiler was at one.
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if (at := frame.f_locals.get("loc")) and getattr(at, "filename", "") in files.values():
            text += f"\n{at.filename}:{at.line}"
    names = "|".join(map(re.escape, files))
    if found := re.search(rf'(?<![\w.-])({names})(?:", line | \(|:)(\d+)', text):
        return cannot_compile(files[found[1]], int(found[2]), _reason(text[: found.start()]))
    if "terminated" in text:  # a word of the lines that take its result
        last = max(line or 0 for _, _, line in advance.co_lines())
        return cannot_compile(advance.co_filename, last, _RETURN)
    return UserError(f"the env does not compile: {advance.co_filename}\n{_reason(text)}")


def run_error(error: Exception, codes: Sequence[CodeType]) -> MaskError:
    """Of an exception in the uncompiled functions."""
    calls = [call for call in traceback.walk_tb(error.__traceback__) if call[0].f_code in codes]
    if not calls:
        return MaskError(f"the env failed ({error}): {_RETURN}")
    where = _place(calls[-1][0].f_code.co_filename, calls[-1][1])
    reason = _DRAWS if re.match(r"'?Random\b", str(error)) else f"{type(error).__name__}: {error}"
    return MaskError(f"the env failed: {where}\n{reason}")


def _reason(text: str) -> str:
    call = text.rpartition("No implementation of function Function(<function")[2]
    text = call.partition("specific error:")[2] or call  # past the calls of plain functions
    for pattern, reason in _REASONS.items():
        if found := re.search(pattern, text):
            return reason.format(*found.groups())
    lines = (line.strip() for line in text.splitlines() if line.strip() and not _NOISE.search(line))
    return f"{next(lines, 'Numba gives no reason').rstrip('.'):.300}. {_ALLOWED}"


def _place(file: str, line: int) -> str:
    return f"{file}, line {line}:\n    {linecache.getline(file, line).strip()}"
