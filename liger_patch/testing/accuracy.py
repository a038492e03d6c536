"""The accuracy rule that every test uses.

Measured against the reference in fp64, our error may be twice that of plain torch in the same dtype, plus a few
units in the last place. That holds for each output and each gradient, in maximum and in RMS error.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

FACTOR = 2
# fp32 gets more units because a GPU's exp2 and division are good to about two each, where torch's are to half of one.
LAST_PLACE_UNITS = {torch.float32: 8, torch.float16: 1, torch.bfloat16: 1, torch.float8_e4m3fn: 0}


def assert_accurate(ours: Tensor | None, plain: Tensor | None, exact: Tensor | None, what: str = "result") -> None:
    """Hold one tensor to the rule: `plain` is torch's in the same dtype, `exact` torch's in fp64."""
    if ours is None or plain is None or exact is None:
        assert ours is None and plain is None, f"{what}: only one side is None"
        return
    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype), (
        f"{what}: {ours.dtype} {list(ours.shape)}, expected {plain.dtype} {list(plain.shape)}"
    )
    unit = LAST_PLACE_UNITS[ours.dtype] * torch.finfo(ours.dtype).eps
    ours, plain, exact = (t.detach().to(exact.device).double() for t in (ours, plain, exact))
    finite = exact.isfinite()
    assert torch.allclose(ours[~finite], exact[~finite], equal_nan=True), f"{what}: infinities or NaNs differ"
    if not finite.any():
        return
    ours, plain, exact = ours[finite], plain[finite], exact[finite]
    # Where plain torch overflowed it earns us no allowance.
    plain_error = (plain - exact).nan_to_num(0.0, 0.0, 0.0)
    norms = {"maximum": lambda t: t.abs().max().item(), "RMS": lambda t: t.square().mean().sqrt().item()}
    for name, norm in norms.items():
        error, allowed = norm(ours - exact), FACTOR * norm(plain_error) + unit * norm(exact)
        assert error <= allowed, f"{what}: {name} error {error:.3g} is above the allowed {allowed:.3g}"


def assert_matches(ours: Callable[..., Any], reference: Callable[..., Any], *inputs: Tensor | None) -> None:
    """Hold `ours(*inputs)` to the rule, with the gradient of every input that asks for one."""
    before = [None if t is None else t.detach().clone() for t in inputs]
    upstream: list[Tensor] = []
    results = _run(ours, inputs, upstream)
    for t, copy in zip(inputs, before, strict=True):
        torch.testing.assert_close(t, copy, rtol=0, atol=0, equal_nan=True, msg="an input was overwritten")
    plain = _run(reference, inputs, upstream)
    wide = [
        t.detach().double().requires_grad_(t.requires_grad) if t is not None and t.is_floating_point() else t
        for t in inputs
    ]
    exact = _run(reference, wide, upstream)
    for what, result in results.items():
        assert_accurate(result, plain[what], exact[what], what)


def _run(function: Callable[..., Any], inputs: Sequence[Tensor | None], upstream: list[Tensor]) -> dict[str, Any]:
    """Outputs and gradients by name. The first call draws the `upstream` gradients and later calls reuse them."""
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results: dict[str, Any] = {f"output {i}": t for i, t in enumerate(outputs)}
    leaves = {f"gradient {i}": t for i, t in enumerate(inputs) if t is not None and t.requires_grad}
    if leaves:
        if not upstream:
            upstream.extend(torch.randn(t.shape, device=t.device).to(t.dtype) for t in outputs)
        pairs = [(t, g.to(t.dtype, copy=True)) for t, g in zip(outputs, upstream, strict=True) if t.requires_grad]
        before = [g.clone() for _, g in pairs]
        gradients = torch.autograd.grad([t for t, _ in pairs], list(leaves.values()), [g for _, g in pairs])
        assert all(map(torch.equal, before, (g for _, g in pairs))), "an incoming gradient was overwritten"
        results.update(zip(leaves, gradients, strict=True))
    return results
