"""Triton builds a small C module for each kind of launch on a GPU, so it needs a C compiler and Python's headers."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig


def c_compiler() -> str | None:
    """The one that Triton would take. It looks no further than `CC` if that is set."""
    return next(filter(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]), None)


@functools.cache
def lack() -> str | None:
    """What Triton needs and this machine lacks, with the remedy; or None."""
    build = getattr(sys.modules.get("triton.knobs"), "build", None)
    if sys.platform != "linux" or getattr(build, "impl", None):  # then it is built in a way that we do not know
        return None
    if (compiler := c_compiler()) is None:
        named = f"CC is {os.environ['CC']!r}, which is not a program" if "CC" in os.environ else "there is none"
        return f"needs a C compiler, and {named}; install gcc (apt-get install build-essential), or set CC to one"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    folders = [sysconfig.get_paths(scheme)["include"], *getattr(build, "backend_dirs", ())]
    if _finds(compiler, "Python.h", folders):
        return None
    if not _finds(compiler, "stdlib.h", folders):
        return f"needs a C compiler, and {compiler} cannot read stdlib.h; run apt-get install build-essential"
    package = f"python{sysconfig.get_python_version()}-dev"
    return f"needs Python.h, which is not in {folders[0]}; install Python's headers (apt-get install {package})"


def _finds(compiler: str, header: str, folders: list[str]) -> bool:
    """The compiler is asked, since it has folders of its own and those of `CPATH`."""
    command = [compiler, "-E", "-x", "c", "-", *(f"-I{folder}" for folder in folders)]
    try:
        return not subprocess.run(command, input=f"#include <{header}>\n".encode(), capture_output=True).returncode
    except OSError:
        return False
