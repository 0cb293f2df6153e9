"""The errors that users can cause and fix. pytest and the command print them without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path


class DatacourtError(Exception):
    """The run could not be completed, as with an invalid manifest, contract, setting or option."""


class InputError(DatacourtError):
    """An error in one of the user's files. `line` starts at 1, and is None for the file as a whole."""

    def __init__(self, problem: str, file: object, line: int | None = None) -> None:
        super().__init__(problem, str(file), line)
        self.problem, self.file, self.line = problem, str(file), line

    def __str__(self) -> str:
        location = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{location}: {self.problem}"


class CrashError(DatacourtError):
    """An unexpected exception. `summary` names its type and source line, and `detail` is its message."""

    def __init__(self, summary: str, detail: str) -> None:
        super().__init__(summary, detail)
        self.summary, self.detail = summary, detail

    @classmethod
    def from_exception(cls, error: BaseException, task: str = "the run") -> "CrashError":
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{Path(frame.filename).name}:{frame.lineno}"
        return cls(f"{task} crashed at {location} with {type(error).__name__}", str(error))

    def __str__(self) -> str:
        return f"{self.summary}: {self.detail}"


class LeakageError(AssertionError):
    """A split that `check_split` or `GuardedSplitter` checked has evaluation rows that leak.

    Attributes:
        count: The number of leaking evaluation rows.
    """

    def __init__(self, message: str, count: int) -> None:
        super().__init__(message, count)
        self.count = count

    def __str__(self) -> str:
        return str(self.args[0])


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise DatacourtError with the install command of `extra`, unless all of `modules` are installed."""
    if not all(find_spec(module) for module in modules):
        raise DatacourtError(
            f"{purpose} needs the [{extra}] extra. Install it from where you got pytest-datacourt; "
            f'in a clone: pip install ".[{extra}]"'
        )


def suggest_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name closest to `name` or, if none is close, lists all."""
    candidates = sorted(valid_names)
    if matches := get_close_matches(name.casefold(), candidates, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {', '.join(candidates)}."
