"""Writes `liger_kernel.json` from the installed Liger-Kernel: `python -m tests.liger_names.record`."""

import importlib
import importlib.metadata
import inspect
import json
from pathlib import Path
from types import SimpleNamespace

from torch import nn

FILE = Path(__file__).with_name("liger_kernel.json")
CONFIG = SimpleNamespace(hidden_size=8, intermediate_size=12, hidden_act="silu")


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [f"{x.kind.name} {x.name}" + ("" if x.default is x.empty else f"={x.default!r}") for x in found]


def describe(thing):
    """The parameters, and for a module also those of its `forward`, and the shapes in its `state_dict`."""
    if not (isinstance(thing, type) and issubclass(thing, nn.Module)):
        return {"call": parameters(thing)}
    first = next(iter(inspect.signature(thing).parameters.values()), None)
    needed = () if first is None or first.default is not first.empty else (CONFIG if first.name == "config" else 8,)
    state = {name: list(value.shape) for name, value in thing(*needed).state_dict().items()}
    return {"call": parameters(thing), "forward": parameters(thing.forward), "state": state}


def main():
    from liger_patch import transformers as ours

    theirs = importlib.import_module("liger_kernel.transformers")
    homes = [theirs, theirs.rms_norm, theirs.functional]
    found = {name: getattr(home, name) for home in homes for name in ours.__all__ if hasattr(home, name)}
    del found["AutoLigerKernelForCausalLM"]
    rows = {"version": importlib.metadata.version("liger-kernel"), "public": sorted(theirs.__all__)}
    rows |= {name: describe(found[name]) for name in sorted(found)}
    FILE.write_text("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in rows.items()) + "\n}\n")


if __name__ == "__main__":
    main()
