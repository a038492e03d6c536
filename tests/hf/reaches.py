"""Calls every method of a tensor, and whatever else reaches for its memory, on lazy logits and on ordinary ones."""

import contextlib
import copy
import json
import pickle
import warnings

import torch
from torch import Tensor

from liger_patch.hf.modules.lazy_logits import defer

# Addresses, fresh memory, and the Python object itself.
UNCOMPARABLE = {"data_ptr", "const_data_ptr", "new", "new_empty", "__hash__", "__dir__", "__sizeof__", "__getstate__"}
IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__"}  # torch's take a second operand by accident
ARGUMENTS = (tuple, lambda: (1,), lambda: (ones(),), lambda: (0, 1))


class Subclass(Tensor):
    pass


def ones():
    return torch.ones(2, 3, 6)


def as_data(x):
    other = ones()
    other.data = x
    return other + 1, other.tolist()


def swapped(x):
    torch.utils.swap_tensors(other := ones(), x)
    return other + 1


REACHES = {
    "to_dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "from_dlpack": torch.from_dlpack,
    "as another's data": as_data,
    "as another's storage": lambda x: (ones().set_(x) + 1, ones().set_(x.untyped_storage()) + 1),
    "shared": lambda x: x.share_memory_().is_shared(),
    "swapped": swapped,
    "constructors": lambda x: (torch.tensor(x), torch.asarray(x), torch.nn.Parameter(x) + 1, x.new([1.0])),
    "as a subclass": lambda x: x.as_subclass(Subclass) + 1,
    "copies": lambda x: (copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))),
    "a copy of a leaf": lambda x: copy.deepcopy(x.requires_grad_()).requires_grad,
    "formatted": lambda x: f"{x}",
    "Python on each element": lambda x: (x.apply_(abs), ones().map_(x, max)),
    "out": lambda x: torch.add(ones(), 1, out=x),
    "out of another shape": lambda x: torch.add(ones()[0], 1, out=x),
    "foreach": lambda x: torch._foreach_add_([x], 1),
    "torch.func": lambda x: (torch.vmap(torch.sin)(x), torch.func.grad(lambda y: (x * y).sum())(ones())),
}


def calls():
    yield from REACHES.items()
    for name in sorted(set(dir(Tensor)) - UNCOMPARABLE):
        if callable(getattr(Tensor, name, None)) and name not in ("__class__", "__init__", "__new__"):
            for arguments in ARGUMENTS[: 3 if name in IN_PLACE_OPERATORS else 4]:
                yield name, lambda x, name=name, arguments=arguments: getattr(x, name)(*arguments())


def comparable(x):
    if isinstance(x, Tensor):
        return str((x.shape, x.dtype, x.to_dense().tolist()))
    if isinstance(x, tuple | list):
        return [comparable(each) for each in x]
    return str(x) if isinstance(x, int | float | str) or hasattr(x, "__array__") else type(x).__name__


def outcome(call, logits, mode):
    torch.manual_seed(1)
    with mode():
        result = call(logits)
    if result is NotImplemented:
        raise TypeError("wrong operands")
    return comparable((result, logits))


def main():
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(4, 6), torch.randn(2, 3, 4)
    found = {"same": 0, "refused": [], "differ": {}}
    for mode in (contextlib.nullcontext, torch.inference_mode):
        for name, call in calls():
            try:
                expected = outcome(call, head(hidden).detach(), mode)
            except Exception:
                continue
            try:
                ours = outcome(call, defer(head, hidden).detach(), mode)
            except Exception as error:
                ours = str(error)
            if ours == expected:
                found["same"] += 1
            elif "fused_linear_cross_entropy=False" in ours:
                found["refused"].append(name)
            else:
                found["differ"][name] = str(ours)[:200]
    print(json.dumps(found))


if __name__ == "__main__":
    main()
