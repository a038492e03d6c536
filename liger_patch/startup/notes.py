"""Saying once what a run has patched, and at its end that this was nothing.

The process that was started often builds no model: it starts others that do. So they share a folder, with an empty file
for each class of model. The first process owns the folder, and removes it at exit.
"""

import atexit
import contextlib
import os
import sys
from typing import Any, NoReturn

_OWNER = "LIGER_PATCH_RUN_OWNER"
_REASONS = {".unsupported": "liger_patch does not support {}", ".untouched": "every part of {} was left alone"}


def disown(environment: dict[str, str]) -> None:
    """Make the next Python that gets this environment the first of its run."""
    environment.pop(_OWNER, None)


class Notes:
    def __init__(self, stem: str, options: dict[str, Any]) -> None:
        self.owner = int(os.environ.setdefault(_OWNER, str(os.getpid())))
        self.folder, self.options = f"{stem}-{self.owner}", options
        self.seen: set[str] = set()  # the files that this process has made, or tried to
        self.stopped = False
        atexit.register(self._finish)

    def add(self, model: str, outcome: str) -> None:
        if _speaks() and self._is_new(f"{model}.{outcome}") and outcome == "patched":
            given = ", ".join(f"{option}={value!r}" for option, value in self.options.items())
            _say(f"patched {model}" + (f", with {given}" if given else ""))

    def stop(self, reason: str) -> NoReturn:
        self.stopped = True
        raise SystemExit(f"liger-patch: error: {reason}")

    def _is_new(self, name: str) -> bool:
        if name in self.seen:
            return False
        self.seen.add(name)
        try:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            open(os.path.join(self.folder, name), "x").close()
        except OSError as error:  # a full disk is no reason to stop training
            return not isinstance(error, FileExistsError)
        return True

    def _finish(self) -> None:
        if os.getpid() != self.owner:
            return
        with contextlib.suppress(OSError):
            for name in os.listdir(self.folder):
                self.seen.add(name)
                os.remove(os.path.join(self.folder, name))
            os.rmdir(self.folder)
        failed = self.stopped or hasattr(sys, "last_value")  # then the error should be the last thing on the screen
        if failed or not _speaks() or any(name.endswith(".patched") for name in self.seen):
            return
        reasons = [
            reason.format(", ".join(models))
            for end, reason in _REASONS.items()
            if (models := sorted(name.removesuffix(end) for name in self.seen if name.endswith(end)))
        ]
        _say(f"warning: nothing was patched, as {', and '.join(reasons) or 'the program built no transformers model'}")


def _speaks() -> bool:
    """One rank on each machine does."""
    return os.environ.get("LOCAL_RANK", "0") in ("0", "-1")


def _say(message: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # the program may have closed it
        sys.stderr.write(f"liger-patch: {message}\n")
