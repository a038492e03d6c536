"""A tensor without memory that raises, and does not crash, when something asks for its address.

`to_dlpack`, `other.data = ...` and C++ extensions pass through neither `__torch_function__` nor `__torch_dispatch__`,
and an ordinary wrapper subclass hands them a null pointer.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Hollow(Tensor):
    """The methods that torch gets wrong for a wrapper subclass. Make one with `hollow`."""

    def as_subclass(self, cls: Any) -> Any:
        return self.view_as(self).as_subclass(cls)

    # These two would take the extra key for a device.
    def new(self, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.new().new_tensor(*args, **kwargs)

    # On the inherited operators, torch 2.13's compiler recurses without end.
    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        return self.add_(other)

    def __isub__(self, other: Any) -> Any:  # type: ignore[misc]
        return self.sub_(other)

    def __imul__(self, other: Any) -> Any:  # type: ignore[misc]
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Any:  # type: ignore[misc]
        return self.div_(other)


def hollow(cls: type[Hollow], shape: Sequence[int], dtype: torch.dtype, device: torch.device, message: str) -> Any:
    # CUDA and ROCm builds can make a storage refuse every access, on any device.
    refuse = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
    keys = None if refuse else _keys_that_refuse_assignment(message)[0]
    tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device, _extra_dispatch_keys=keys)
    with torch._C.DisableTorchFunctionSubclass():
        if refuse:
            refuse(tensor.untyped_storage()._cdata, message)
        else:
            torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


@functools.cache
def _keys_that_refuse_assignment(message: str) -> tuple[Any, ...]:
    """Other builds can refuse only a writable address, so the storage must not get into an ordinary tensor.

    `other.data = tensor` first asks the dispatcher whether the two are compatible. Autograd's key answers that before a
    subclass is asked, so the tensor carries an earlier key, which torch keeps for outside use and gives to no tensor.
    The libraries are returned to keep their registrations alive.
    """

    def refuse(*_: Tensor) -> bool:
        raise RuntimeError(message)

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "DeferredInit")
    aten.impl("_has_compatible_shallow_copy_type", refuse, "DeferredInit")
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse("DeferredInit")), everything, aten
