"""The `chroma` and `wild3r` programs: arguments in, formatted results out."""

import sys
from types import TracebackType

_report_fault = sys.excepthook


def _report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    """Ctrl-C is no fault, even where an import that it stopped raises another error for it."""
    if any(isinstance(one, KeyboardInterrupt) for one in (error, error.__cause__, error.__context__)):
        print("error: interrupted", file=sys.stderr)
    else:
        _report_fault(kind, error, traceback)


sys.excepthook = _report  # here, because the programs' own imports come before any code that could catch it
