"""What a GPU gives the fused layer, in plain torch: its kernels, and graphs that run no Python.

The torch backend never takes the fused layer, and the interpreter needs seconds for each pass.
"""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from liger_patch import kernels, reference, registry
from liger_patch.ops.internal import ACTIVATIONS, KERNEL_DTYPES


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


def add(total, x, update, scale, update_weight, update_eps, normed, weight, norm, gain=None):
    update = update if update_weight is None else reference.rms_norm(update, update_weight, update_eps, *norm[1:])
    total.copy_(((x + scale * update) * (1 if gain is None else gain)).view(total.shape))
    if normed is not None:
        norm_forward(normed, total.view(x.shape), weight, norm)


def glu(gate_up, activation):
    name, halves = next(name for name, own in ACTIVATIONS.items() if own == activation), gate_up.chunk(2, 1)
    return reference.swiglu(*halves) if name == "silu" else reference.geglu(*halves, name)


def gated(gate, up, activation):
    return gate.sigmoid() * up if activation == "sigmoid" else glu(torch.cat([gate, up], -1), activation)


def gated_backward(dy, gate, up, activation):
    return pulled_back(lambda *halves: gated(*halves, activation), (gate, up), dy)[1:]


def glu_backward(dgate_up, dy, gate_up, activation, rebuild):
    product, found = pulled_back(lambda x: glu(x, activation), (gate_up,), dy)
    dgate_up.copy_(found)
    if rebuild:
        dy.copy_(product)


def turned(qkv, weights, cos, sin, norm, shape):
    heads, kv_heads, size, rotary = shape
    parts = qkv.view(len(qkv), -1, size).tensor_split([heads, heads + kv_heads], 1)
    q, k, *v = [reference.rms_norm(x, w, *norm) for x, w in zip(parts, weights, strict=False)] or parts[:2]
    x, rest = torch.cat([q, k], 1).unflatten(0, (-1, cos.shape[:-1].numel())).split([rotary, size - rotary], 3)
    if rotary:
        other = torch.cat([-x[..., rotary // 2 :], x[..., : rotary // 2]], 3)
        x = x * cos.view(-1, 1, rotary) + other * sin.view(-1, 1, rotary)
    return torch.cat([torch.cat([x, rest], 3).flatten(0, 1), *v], 1).flatten(1)


def rope_forward(out, qkv, cos, sin, weights, norm, shape, cache=None, counts=None):
    (heads, kv_heads, *_), qk = shape, turned(qkv, weights or (), cos, sin, norm, shape)
    out[:, : qk.shape[1]] = qk
    if cache is not None:
        _, batch, _, slots, size = cache.shape
        new = out.view(batch, -1, heads + 2 * kv_heads, size)[:, :, heads:].unflatten(2, (2, -1)).permute(2, 0, 3, 1, 4)
        # How many tokens back each slot's newest one is.
        back = ((counts[:, None] - 1 - torch.arange(slots)) % slots)[None, :, None, :, None]
        taken = new.flip(3).take_along_dim(back.clamp(max=new.shape[3] - 1), 3)
        cache.copy_(taken.where(back < new.shape[3], cache))


def rope_backward(dqkv, qkv, cos, sin, weights, norm, shape, train_weights):
    weights = weights or ()
    dqk = dqkv if len(weights) == 3 else dqkv[:, : (shape[0] + shape[1]) * shape[2]]
    _, found, *dweights = pulled_back(lambda x, *w: turned(x, w, cos, sin, norm, shape), (qkv, *weights), dqk)
    dqk.copy_(found[:, : dqk.shape[1]])
    return dweights[:2] or [None, None]


def attend(q, k, v, sinks, ranges, key_mask, scale, causal, window, softcap):
    out = reference.attention(q, k, v, scale, causal, window, softcap, sinks, ranges, key_mask)
    # In place of the log-sum-exp, the backward pass is handed the sinks.
    carried = q.new_full(q.shape[:3], torch.nan) if sinks is None else sinks[:, None].expand(q.shape[:3]).clone()
    return out.transpose(1, 2).contiguous().transpose(1, 2), carried


def attend_backward(dq, dk, dv, dout, out, carried, q, k, v, *masking):
    sinks = None if carried.isnan().all() else carried[0, :, 0]
    _, *found = pulled_back(lambda *x: attend(*x, sinks, *masking)[0], (q, k, v), dout)
    torch._foreach_copy_([dq, dk, dv], found)
    if sinks is not None:  # the statistics of one query that give their gradient
        _, dsinks = pulled_back(lambda x: attend(q, k, v, x, *masking)[0], (sinks,), dout)
        return torch.stack([sinks / math.log(2), -dsinks], 1)[None, ..., None]
    return None


def attend_one(q, k, v, splits, sinks, starts, lengths, positions, position, scale, window, softcap):
    return reference.decode_attention(q, k, v, scale, starts, lengths, position, window, softcap, sinks).contiguous()


def gather(out, x, index, starts):
    if starts is None:
        return out.copy_(x[index])
    owners = torch.searchsorted(starts, torch.arange(len(index)), right=True) - 1
    return out.copy_(x.new_zeros(len(out) + 1, x.shape[1]).index_add(0, owners, x[index])[:-1])


def on_memory_alone(function):
    """Like a kernel, it is seen by neither autograd nor autocast."""

    def run(*args):
        with torch.autocast("cpu", enabled=False):
            return function(*(x.data if isinstance(x, torch.Tensor) else x for x in args))

    return run


KERNELS = {
    kernels.rms_norm: {"forward_into": norm_forward, "backward_into": norm_backward},
    kernels.residual: {"add": add},
    kernels.glu: {"forward": gated, "backward": gated_backward, "forward_joined": glu, "backward_joined": glu_backward},
    kernels.head_rope: {"forward": rope_forward, "backward": rope_backward},
    kernels.attention: {"forward": attend, "backward_into": attend_backward, "attend_one": attend_one},
    kernels.gather: {"rows_into": gather},
    kernels.few_rows: {"suits": lambda *_: False},
}


def install(monkeypatch):
    """The fused layer then runs wherever it would on a GPU."""

    def all_on_triton(ops, device, dtype):
        return "attention" in ops and dtype in KERNEL_DTYPES and not registry.wants_references()

    monkeypatch.setattr(registry, "all_on_triton", all_on_triton)
    for module, functions in KERNELS.items():
        for name, function in functions.items():
            monkeypatch.setattr(module, name, on_memory_alone(function))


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
