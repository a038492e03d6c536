"""What a GPU gives the fused layer, in plain torch: its kernels, and graphs that run no Python.

The torch backend never takes the fused layer, and the interpreter needs seconds for each pass.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from liger_patch import kernels, reference
from liger_patch.ops._glu import ACTIVATIONS


def pulled_back(function, inputs, upstream):
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        out = function(*leaves)
        found = iter(torch.autograd.grad(out, [x for x in leaves if x is not None], upstream.to(out.dtype)))
    return out.detach(), *(x if x is None else next(found) for x in leaves)


def norm_forward(out, x, weight, norm):
    return out.copy_(reference.rms_norm(x, weight, *norm))


def norm_backward(dx, dy, x, weight, train_weight, norm, addend=None, y=None):
    out, found, dweight = pulled_back(lambda x, weight: reference.rms_norm(x, weight, *norm), (x, weight), dy)
    dx.copy_(found if addend is None else found + addend)
    if y is not None:
        y.copy_(out)
    return dweight if train_weight else None


def add(total, x, update, update_gain, update_eps, normed, gain, norm):
    update = update if update_gain is None else reference.rms_norm(update, update_gain, update_eps, *norm[1:])
    total.copy_((x + update).view(total.shape))
    if normed is not None:
        norm_forward(normed, total, gain, norm)


def glu(gate_up, activation):
    name, halves = next(name for name, own in ACTIVATIONS.items() if own == activation), gate_up.chunk(2, 1)
    return reference.swiglu(*halves) if name == "silu" else reference.geglu(*halves, name)


def glu_backward(dgate_up, dy, gate_up, activation, rebuild):
    product, found = pulled_back(lambda x: glu(x, activation), (gate_up,), dy)
    dgate_up.copy_(found)
    if rebuild:
        dy.copy_(product)


def turned(qkv, q_gain, k_gain, cos, sin, norm, heads, kv_heads):
    size = cos.shape[-1]
    q, k, _ = qkv.view(len(qkv), -1, size).split([heads, kv_heads, kv_heads], 1)
    q, k = (x if gain is None else reference.rms_norm(x, gain, *norm) for x, gain in ((q, q_gain), (k, k_gain)))
    x = torch.cat([q, k], 1).view(-1, cos.numel() // size, heads + kv_heads, size)
    other = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], 3)
    return (x * cos.view(-1, 1, size) + other * sin.view(-1, 1, size)).view(len(qkv), -1)


def rope_forward(out, qkv, cos, sin, gains, norm, heads, kv_heads, cache=None, counts=None):
    qk = turned(qkv, *gains or (None, None), cos, sin, norm, heads, kv_heads)
    out[:, : qk.shape[1]] = qk
    if cache is not None:
        _, batch, _, slots, size = cache.shape
        new = out.view(batch, -1, heads + 2 * kv_heads, size)[:, :, heads:].unflatten(2, (2, -1)).permute(2, 0, 3, 1, 4)
        # How many tokens back each slot's newest one is.
        back = ((counts[:, None] - 1 - torch.arange(slots)) % slots)[None, :, None, :, None]
        taken = new.flip(3).take_along_dim(back.clamp(max=new.shape[3] - 1), 3)
        cache.copy_(taken.where(back < new.shape[3], cache))


def rope_backward(dqkv, qkv, cos, sin, gains, norm, heads, kv_heads, train_gains):
    dqk = dqkv[:, : (heads + kv_heads) * cos.shape[-1]]
    inputs = (qkv, *(gains or (None, None)))
    _, found, *dgains = pulled_back(lambda *x: turned(*x, cos, sin, norm, heads, kv_heads), inputs, dqk)
    dqk.copy_(found[:, : dqk.shape[1]])
    return dgains


def attend(q, k, v, sinks, ranges, key_mask, scale, causal, window, softcap):
    out = reference.attention(q, k, v, scale, causal, window, softcap, sinks, ranges, key_mask)
    return out.transpose(1, 2).contiguous().transpose(1, 2), q.new_zeros(q.shape[:3])


def attend_backward(dq, dk, dv, dout, out, lse, q, k, v, *masking):
    _, *found = pulled_back(lambda *x: attend(*x, None, *masking)[0], (q, k, v), dout)
    torch._foreach_copy_([dq, dk, dv], found)


def attend_one(q, k, v, splits, sinks, starts, lengths, positions, position, scale, window, softcap):
    return reference.decode_attention(q, k, v, scale, starts, lengths, position, window, softcap, sinks).contiguous()


def on_memory_alone(function):
    """Like a kernel, it is seen by neither autograd nor autocast."""

    def run(*args):
        with torch.autocast("cpu", enabled=False):
            return function(*(x.data if isinstance(x, torch.Tensor) else x for x in args))

    return run


KERNELS = {
    kernels.rms_norm: {"forward_into": norm_forward, "backward_into": norm_backward},
    kernels.residual: {"add": add},
    kernels.glu: {"forward_joined": glu, "backward_joined": glu_backward},
    kernels.head_rope: {"forward": rope_forward, "backward": rope_backward},
    kernels.attention: {"forward": attend, "backward_into": attend_backward, "attend_one": attend_one},
    kernels.few_rows: {"suits": lambda *_: False},
}


def pinned(x):
    """Aliases, which stay on the old memory when a parameter moves."""
    return x.detach() if isinstance(x, torch.Tensor) else [*map(pinned, x)] if isinstance(x, list | tuple) else x


class Tape(TorchDispatchMode):
    """Runs `function` at the first call. Later calls repeat its operators on the same memory, as a graph does."""

    def __init__(self, function):
        super().__init__()
        self.function, self.steps = function, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if torch.Tag.data_dependent_output in operator.tags:
            raise RuntimeError(f"a capture cannot wait for the value of {operator}")
        launches = not operator.is_view and "empty" not in operator.__name__
        if isinstance(out, torch.Tensor | list | tuple) and launches:
            self.steps.append((operator, pinned(args), kwargs or {}, pinned(out)))
        return out

    @torch.no_grad()
    def replay(self):
        if function := vars(self).pop("function", None):
            with self:
                return function()
        for operator, args, kwargs, out in self.steps:
            new = operator(*args, **kwargs)
            for before, after in zip(out, new, strict=True) if isinstance(out, list) else [(out, new)]:
                if before is not None and not operator._schema.is_mutable:
                    before.copy_(after)
