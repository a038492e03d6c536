"""Python imports this as it starts, since `liger-patch run` has put this folder first on PYTHONPATH.

Any Python that the program starts gets here too, whatever its version and whatever is installed in it.
"""

import importlib.util
import os
import sys

folder = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != folder]

if sys.hexversion < 0x030B0000:
    sys.stderr.write("liger-patch: " + sys.executable + " is older than Python 3.11, so it runs unpatched\n")
else:
    # By its path: this is the copy whose command was run, and this Python's environment may have another, or none.
    spec = importlib.util.spec_from_file_location("liger_patch", os.path.join(os.path.dirname(folder), "__init__.py"))
    assert spec and spec.loader
    sys.modules["liger_patch"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["liger_patch"])
    importlib.import_module("liger_patch.startup").begin()

# This file hides the environment's own sitecustomize, which still has to run.
this = sys.modules.pop("sitecustomize")
try:
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
finally:
    sys.modules.setdefault("sitecustomize", this)
