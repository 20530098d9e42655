"""What went wrong in a user's compiled env, at their own line and in plain words."""

import linecache
import os
import re
import traceback
from collections.abc import Iterable
from types import CodeType

from rllib_masked_trading.envs.compiled_env.draws import METHODS
from rllib_masked_trading.errors import MaskError, UserError

_ALLOWED = "Compiled code takes numbers, arrays, tuples, `math` and functions of yours"
# What Numba says, and what that means. The first that fits is given.
_REASONS = {
    r"name '(\w+)' is not defined": "`{0}` is not defined",
    r"Untyped global name '(\w+)'": "`{0}` cannot be used here. " + _ALLOWED,
    r"(?:Field|attribute) '(\w+)' (?:was not found in record|of type Record)": (
        "the state has no field `{0}`; declare it in self.state"
    ),
    r"Cannot resolve (?:static_)?set(?:attr|item): \(?Record|setitem[^\n]*\n\s*>>> \w+\(Record": (
        "the state has no such field, or this value does not fit it; fill an array with [:]"
    ),
    r"attribute '(\w+)' of type Random|Random\.(\w+)|'(\w+)'\) for Random": (
        f"`rng` draws one number at a time, by {', '.join(METHODS)}"
    ),
    r"Unknown attribute '(\w+)' of type Module": "`{0}` cannot be used here. " + _ALLOWED,
    r"Unknown attribute '(\w+)' of type (\S+)": "a {1} has no `{0}` in compiled code",
    r"setitem\((?:readonly|UniTuple|Tuple)|Cannot modify readonly|STORE_GLOBAL": (
        "constants and globals cannot be changed; keep what changes in the state"
    ),
    r"Cannot unify (.+?) and (.+?) for '(\w+)": "`{2}` is both {0} and {1}; give it one type",
    r"Can't unify return type": "every path through a function must return the same types",
    r"getitem\([^\n]*\bfloat\d+\)|setitem\([^\n]*?[CA]\), float\d+,|array index type float": (
        "an index must be a whole number; use // or int()"
    ),
    r"IMPORT_NAME": "put the import at the top of the file",
    r"NRT required": "a GPU cannot make a new array, list or string; keep room in the state",
    r">>> (?:static_)?(\w+)\((.*)\)": "there is no compiled `{0}` of ({1}). " + _ALLOWED,
}
_RETURN = "it must return (reward, terminated): a number and a flag"
_NOISE = re.compile(r"Failed in |Internal error|During:|Rejected as|$")


def cannot_compile(file: str, line: int, reason: str) -> UserError:
    return UserError(f"the env does not compile: {_place(file, line)}\n{reason}")


def compile_error(error: Exception, codes: Iterable[CodeType], advance: CodeType) -> UserError:
    """Numba's message nests the calls that led to the fault, and the innermost line comes first."""
    text = re.sub(r"\x1b\[\d*m", "", str(error))
    files = {os.path.basename(code.co_filename): code.co_filename for code in codes}
    names = "|".join(map(re.escape, files))
    found = re.search(rf'(?<![\w.-])({names})(?:", line | \(|:)(\d+)', text)
    if not found and "terminated" in text:  # only the line that takes its result has that word
        return cannot_compile(advance.co_filename, advance.co_firstlineno, _RETURN)
    if not found:
        return UserError(f"the env does not compile: {_reason(text)}")
    return cannot_compile(files[found[1]], int(found[2]), _reason(text[: found.start()]))


def run_error(error: Exception, codes: Iterable[CodeType]) -> MaskError:
    """Of an exception in the uncompiled functions."""
    own = set(codes)
    calls = [call for call in traceback.walk_tb(error.__traceback__) if call[0].f_code in own]
    where = f" {_place(calls[-1][0].f_code.co_filename, calls[-1][1])}\n" if calls else " "
    return MaskError(f"the env failed:{where}{type(error).__name__}: {error}")


def _reason(text: str) -> str:
    call = text.rpartition("No implementation of function Function(<function")[2]
    text = call.partition("specific error:")[2] or call  # past the calls of our own functions
    for pattern, reason in _REASONS.items():
        if found := re.search(pattern, text):
            return reason.format(*found.groups())
    lines = (line.strip() for line in text.splitlines() if not _NOISE.match(line.strip()))
    return f"{next(lines, 'Numba gives no reason'):.300} {_ALLOWED}"


def _place(file: str, line: int) -> str:
    return f"{file}, line {line}:\n    {linecache.getline(file, line).strip()}"
