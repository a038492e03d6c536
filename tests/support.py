import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=["fp32", "fp16", "bf16"])


def exhaustive(*cases):
    """Parameters that only `make test-all` runs."""
    return [pytest.param(*x if isinstance(x, tuple) else (x,), marks=pytest.mark.exhaustive) for x in cases]


def randn(*shape, dtype=FP32, scale=1.0, grad=True):
    """Drawn on the CPU, so that both kinds of machine see the same numbers."""
    return (torch.randn(shape) * scale).to(DEVICE, dtype).requires_grad_(grad)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randint(high, *shape):
    return torch.randint(high, shape).to(DEVICE)


# Ways to hold the same values in other memory.
LAYOUTS = {
    "transposed": lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
    "permuted": lambda x: x.transpose(0, -2).contiguous().transpose(0, -2),
    "sliced": lambda x: torch.cat([x * torch.nan, x], -1)[..., x.shape[-1] :],
    "stepped": lambda x: torch.stack([x, x * torch.nan], -1)[..., 0],
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def laid_out(layout, *tensors):
    return [LAYOUTS[layout](t.detach()).requires_grad_(t.requires_grad) for t in tensors]
