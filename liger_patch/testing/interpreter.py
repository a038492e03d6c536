"""Runs ordinary `@triton.jit` kernels on CPU tensors, with a GPU's arithmetic.

Triton's interpreter keeps bf16 and fp8 values as integers and computes on those bits, truncates where a GPU rounds,
and works only if TRITON_INTERPRET was set before Triton was imported. This module repairs all three through private
names, so `tests/test_interpreter.py` has a test for each repair.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language import target_info
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

# Triton's name -> the torch dtype that knows the format, and the integer type that holds its bits.
_PACKED = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}
# The interpreter rewires the `triton.language` module for the length of a launch.
_one_launch_at_a_time = threading.RLock()


def run(kernel: JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    _repair()
    with _one_launch_at_a_time, _device_functions_callable(), np.errstate(all="ignore"):
        _interpreted(kernel.fn).run(*args, grid=grid, warmup=False, **options)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


@functools.cache
def _device_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return _interpreted(function).rewrite()


@contextlib.contextmanager
def _device_functions_callable() -> Iterator[None]:
    # Library functions such as tl.sum reach the language under the name `core`, which a launch does not rewire.
    scope = interpreter._patch_lang(tl.standard.cdiv.fn)
    scope.set_attr(JITFunction, "__call__", lambda self, *args, **kwargs: _device_function(self.fn)(*args, **kwargs))
    scope.set_attr(target_info, "current_target", lambda: None)  # or a GPU in the machine would bring inline PTX
    scope.set_attr(tl.block_type, "__init__", _block_init)
    scope.set_attr(tl.tensor, "__init__", _tensor_init)
    try:
        yield
    finally:
        scope.restore()


# For speed alone: describing the same few shapes over and over takes a third of the interpreter's time.
_described: dict[Any, dict[str, Any]] = {}


def _block_init(self: Any, element_ty: Any, shape: Any, describe: Any = tl.block_type.__init__) -> None:
    if (key := (element_ty.name, *(getattr(size, "value", size) for size in shape))) not in _described:
        describe(self, element_ty, shape)
        _described[key] = dict(vars(self))
    vars(self).update(_described[key], element_ty=element_ty)


def _tensor_init(self: Any, handle: Any, type: Any, describe: Any = tl.tensor.__init__) -> None:
    if type.name not in _described:
        describe(self, handle, type)
        _described[type.name] = dict(vars(self), handle=None)
    vars(self).update(_described[type.name], handle=handle, type=type, dtype=type.scalar)


def _is_packed(value: Any) -> bool:
    return isinstance(value, Handle) and value.dtype.scalar.name in _PACKED


def _unpack(value: Any) -> Any:
    if not _is_packed(value):
        return value
    dtype, _ = _PACKED[value.dtype.scalar.name]
    return Handle(torch.from_numpy(value.data.copy()).view(dtype).float().numpy(), tl.float32)


def _convert(data: Any, to: Any) -> Any:
    if to.name not in _PACKED:
        return Handle(np.asarray(data).astype(interpreter._get_np_dtype(to)), to)
    dtype, bits = _PACKED[to.name]
    values = torch.from_numpy(np.array(data, dtype=np.float32))
    if dtype is torch.float8_e4m3fn:  # a GPU's conversion saturates
        values = values.clamp(-448, 448)
    return Handle(values.to(dtype).view(bits).numpy(), to)


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` by the decorated function, which receives the original first."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


@functools.cache
def _repair() -> None:
    def cast(original: Any, builder: Any, value: Any, to: Any, *rounding: Any) -> Any:
        if _is_packed(value) or to.scalar.name in _PACKED:
            return _convert(_unpack(value).data, to.scalar)
        return original(builder, value, to, *rounding)

    def arithmetic(original: Any, builder: Any, *args: Any) -> Any:
        result = original(builder, *map(_unpack, args))
        if result.data.dtype == bool:  # a comparison keeps its operands' type, and a splat then turns it into that
            return Handle(result.data, tl.int1)
        return _convert(result.data, args[0].dtype.scalar) if _is_packed(args[0]) else result

    for name in ("cast_impl", "create_fp_to_fp"):
        _wrap(Builder, name)(cast)
    for name in ("binary_op", "unary_op"):
        _wrap(Builder, name)(arithmetic)
    _wrap(Builder, "create_dot")(lambda original, builder, *args: original(builder, *map(_unpack, args)))
    Builder.get_bf16 = lambda builder, value: _convert([value], tl.bfloat16)
    # A GPU's maximum and minimum pass over a NaN.
    Builder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    Builder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)

    @_wrap(Builder, "create_masked_load")
    def undefined_lanes_are_nan(
        original: Any, builder: Any, pointers: Any, mask: Any, other: Any, *rest: Any, **named: Any
    ) -> Any:
        if other is None and pointers.get_element_ty().is_floating():
            other = _convert(np.full(pointers.data.shape, np.nan), pointers.get_element_ty())
        return original(builder, pointers, mask, other, *rest, **named)

    @_wrap(interpreter, "_implicit_cvt")
    def typed_scalars(original: Any, argument: Any) -> Any:
        dtype = {float: tl.float32, bool: tl.int1}.get(type(argument))
        return original(argument) if dtype is None else tl.tensor(_convert([argument], dtype), dtype)

    @_wrap(interpreter, "_patch_lang_tensor")
    def loop_bounds(original: Any, tensor: Any, scope: Any) -> None:
        original(tensor, scope)  # its __index__ calls int() on a 1-element array, which numpy 2.4 refuses
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    # For speed alone: an overflow check whose result is thrown away, and a table rebuilt per op.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_dtypes: dict[str, Any] = {}

    @_wrap(interpreter, "_get_np_dtype")
    def remembered(original: Any, dtype: Any) -> Any:
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = original(dtype)
        return numpy_dtypes[dtype.name]
