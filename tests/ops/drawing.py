"""Draws the arguments of one generated call, and holds the call to its reference."""

import functools
import inspect
import random
import zlib

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from liger_patch.kernels import launcher
from tests.ops.unlucky import assert_all_accurate
from tests.support import BF16, DEVICE, FP16, FP32, ON_GPU

# On a GPU each new form of a call costs a compilation, so examples share their forms there.
EXAMPLES_A_FORM = 6 if ON_GPU else None

DTYPES = (BF16, FP32, FP16)
LAYOUTS = ("dense", "transposed", "permuted", "sliced", "stepped", "offset", "expanded", "constant")
WRITABLE = LAYOUTS[:-2]
ORDINARY = ("normal", "wide", "tiny", "ties", "zeros")
EXTREME = (*ORDINARY, "huge", "shifted")


def generated(test):
    """Makes `test(case)` or `test(case, op)` a hypothesis test."""

    def alone(data):
        test(Case(data, test.__name__))

    def for_an_op(data, op):
        test(Case(data, op), op)

    run = for_an_op if "op" in inspect.signature(test).parameters else alone
    run.__name__ = run.__qualname__ = test.__name__
    if hypothesis.settings().derandomize:  # hypothesis would seed every test alike, by the source of `run`
        run = hypothesis.seed(zlib.crc32(test.__name__.encode()))(run)
    return hypothesis.given(data=st.data())(run)


class Case:
    def __init__(self, data, name):
        self.data, self.buffers, self.shared = data, [], None
        self.generator = torch.Generator().manual_seed(data.draw(st.integers(0, 2**16), "seed"))
        if EXAMPLES_A_FORM:
            forms = range(max(1, hypothesis.settings().max_examples // EXAMPLES_A_FORM))
            self.shared = random.Random(f"{name} {self.any('form', forms)}")

    def any(self, label, options):
        """A choice that one binary serves whichever way it falls."""
        return self.data.draw(st.sampled_from(options), label)

    def form(self, label, options):
        """A choice that kernels are specialised on."""
        if self.shared is None:
            return self.any(label, options)
        hypothesis.note(f"{label}: {(choice := self.shared.choice(options))!r}")
        return choice

    def flag(self, label):
        return self.form(label, (False, True))

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def randint(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def values(self, name, shape, dtype, kinds=ORDINARY):
        x, kind = self.randn(*shape), self.any(f"values of {name}", kinds)
        return {
            "normal": lambda: x,
            "wide": lambda: x * 8,
            "tiny": lambda: x * (1e-3 if dtype == FP16 else 1e-10),
            "huge": lambda: x * (3e3 if dtype == FP16 else 1e10),
            "shifted": lambda: x - 1e4,
            "ties": lambda: x.round() / 2,
            "zeros": lambda: x * (x > 1),
            "masked": lambda: x.masked_fill(self.randn(*shape) > 0, -torch.inf),
            "lowest": lambda: x.masked_fill(self.randn(*shape) > 0, torch.finfo(dtype).min),
        }[kind]().to(dtype)

    def tensor(self, name, shape, dtype, kinds=ORDINARY, grad=False, layouts=LAYOUTS):
        return self.placed(name, self.values(name, shape, dtype, kinds), layouts).requires_grad_(grad)

    def placed(self, name, values, layouts=LAYOUTS):
        """`values` on the device, in a buffer whose other elements would spoil any result that they reached."""
        layout = self.form(f"layout of {name}", layouts)
        strides, start, end = _arranged(layout, values.shape, padded=self.shared is not None)
        spoiler = torch.nan if values.is_floating_point() else True if values.dtype == torch.bool else 2**30
        buffer = torch.full((end,), spoiler).to(values.dtype)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        buffer.as_strided(values.shape, strides, start)[distinct] = values[distinct]
        self.buffers.append((name, on_device := buffer.to(DEVICE, copy=True), buffer))
        return on_device.as_strided(values.shape, strides, start)

    def check(self, ours, reference, *inputs, kernels, written=(), **judging):
        """Outputs and gradients of `ours(*inputs)` meet the rule, and only the tensors named `written` change.

        `kernels` are the forward and the backward kernel that must have run, if there is anything to compute.
        """
        copies = [x if x is None else x.detach().to("cpu", copy=True).contiguous() for x in inputs]
        trained = [i for i, x in enumerate(inputs) if x is not None and x.requires_grad]
        launched, upstream, run = set(), {}, launcher._run

        def both_passes(function, arguments):
            outputs = function(*arguments)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            results = {f"output {i}": y for i, y in enumerate(outputs)}
            if pairs := [(y, incoming(name, y)) for name, y in results.items() if y.requires_grad]:
                ends, gradients = zip(*pairs, strict=True)
                gradients = torch.autograd.grad(ends, [arguments[i] for i in trained], gradients)
                results |= {f"gradient {i}": g for i, g in zip(trained, gradients, strict=True)}
            return results

        def incoming(name, y):
            if name not in upstream:
                upstream[name] = self.tensor(f"gradient of {name}", y.shape, y.dtype, ("normal", "zeros", "tiny"))
                return upstream[name]
            return upstream[name].to("cpu", y.dtype).contiguous()

        def on_cpu(wide):
            arguments = [x.double() if wide and x is not None and x.is_floating_point() else x for x in copies]
            return both_passes(
                reference, [x.detach().requires_grad_() if i in trained else x for i, x in enumerate(arguments)]
            )

        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(launcher, "_run", lambda k, *a, **o: (launched.add(k.__name__), run(k, *a, **o)))
            results = both_passes(ours, inputs)
        if inputs[0].numel():
            assert launched >= set(kernels if trained else kernels[:1])
        for name, buffer, before in self.buffers:
            after = buffer.cpu()
            if name in written:  # what lies around it must stay as it was
                around = before.float().isnan()
                assert after.float()[around].isnan().all(), f"a write strayed outside {name}"
            else:
                assert torch.equal(after.view(torch.uint8), before.view(torch.uint8)), f"{name} was overwritten"
        assert_all_accurate(results, functools.partial(on_cpu, False), on_cpu(True), **judging)


def _arranged(layout, shape, padded):
    """Strides, first element and buffer size. With `padded`, the strides' specialisation does not follow a length."""
    order, strides = list(range(len(shape))), [0] * len(shape)
    if layout == "transposed" and len(shape) > 1:
        order[-2:] = order[-1], order[-2]
    if layout == "permuted" and len(shape) > 2:
        order[-3:-1] = order[-2], order[-3]
    step = 2 if layout == "stepped" else 1
    for dim in reversed(order):
        repeats = layout == "constant" or (layout == "expanded" and dim == 0)
        strides[dim], size = 0 if repeats else step, max(1, shape[dim])
        if padded and layout == "transposed" and dim == order[-1]:
            size = 16 * (size // 16 + 1)
        step *= 1 if repeats else size + (3 if layout == "sliced" and dim == order[-1] else 0)
    start = 1 if layout == "offset" else 16
    return strides, start, start + step + 16
