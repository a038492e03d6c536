"""The op benchmarks: each case's inputs, the least work that it takes, and its peers."""

import functools
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import harness
from benchmarks.harness import WORKLOADS
from liger_patch import ops, reference
from liger_patch.reference.divergence import logprob_divergence
from liger_patch.transformers import LigerJSD, LigerKLDIVLoss

Arm = Callable[..., Any]


@dataclass
class Case:
    inputs: tuple[Tensor, ...]
    arms: dict[str, Arm]  # "ours" comes first
    # The forward pass's and, if there is one, the backward pass's; a case has either bytes or operations.
    bytes_moved: tuple[int, ...] = ()
    operations: tuple[int, ...] = ()
    both_passes_only: bool = False
    in_place: tuple[Arm, ...] = ()  # these turn their input into its gradient going forward, so only "both" is timed
    upstream_is_one: bool = False  # as in `loss.backward()`, for which a peer skips a pass


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16, grad: bool = True) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda").requires_grad_(grad)


def heads(batch: int, length: int, counts: tuple[int, ...], size: int) -> tuple[Tensor, ...]:
    """Laid out as a projection leaves them."""
    return tuple(randn(batch, length, n, size, grad=False).transpose(1, 2).requires_grad_() for n in counts)


def peer(module: str, name: str, *extra: Any, **options: Any) -> Arm:
    """Imported when first called, so that our own arms run without the peers installed."""
    return lambda *inputs: getattr(importlib.import_module(module), name)(*inputs, *extra, **options)


def liger(name: str, *extra: Any, **options: Any) -> Arm:
    return peer("liger_kernel.transformers.functional", f"liger_{name}", *extra, **options)


def compiled(function: Arm) -> Arm:
    return torch.compile(function, dynamic=False)


def rope() -> Case:
    q, k = heads(4, 4096, (32, 8), 128)
    cos, sin = (randn(1, 4096, 64, grad=False).repeat(1, 1, 2) for _ in range(2))
    arms: dict[str, Arm] = {"ours": ops.rope, "torch": reference.rope, "liger": liger("rope")}
    return Case((q, k, cos, sin), arms, (2 * (q.nbytes + k.nbytes + cos.nbytes),) * 2)


def serving(op: str, shapes: list[tuple[int, ...]], tokens: int, rotary: int, out_size: int) -> Case:
    parts = [randn(tokens, *shape, grad=False) for shape in shapes]
    inputs = (*parts, torch.arange(tokens, device="cuda") % 4096, randn(4096, rotary, dtype=torch.float32, grad=False))
    call = functools.partial(getattr(ops, op), errors=torch.zeros(1, dtype=torch.int32, device="cuda"))

    def plain(*inputs: Tensor) -> Any:
        ops.pin(op, "torch")
        try:
            return call(*inputs)
        finally:
            ops.pin(op, None)

    moved = sum(x.numel() * (2 + out_size) for x in parts) + inputs[-1].nbytes
    return Case(inputs, {"ours": call, "torch": plain}, (moved,))


def rms_norm(rows: int, width: int) -> Case:
    x, plain = randn(rows, width), functools.partial(reference.rms_norm, eps=1e-6)
    arms: dict[str, Arm] = {"ours": ops.rms_norm, "torch": plain, "liger": liger("rms_norm", 1e-6)}
    return Case((x, randn(width)), arms, (2 * x.nbytes, 3 * x.nbytes))


def layer_norm(rows: int, width: int) -> Case:
    def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, (width,), weight, bias)

    x = randn(rows, width)
    arms: dict[str, Arm] = {"ours": ops.layer_norm, "torch": plain, "liger": liger("layer_norm", 1e-5)}
    return Case((x, randn(width), randn(width)), arms, (2 * x.nbytes, 3 * x.nbytes))


def glu(op: str) -> Case:
    gate, up = randn(8192, 8192), randn(8192, 8192)
    arms: dict[str, Arm] = {"ours": getattr(ops, op), "torch": getattr(reference, op), "liger": liger(op)}
    return Case((gate, up), arms, (3 * gate.nbytes, 5 * gate.nbytes))


def softplus(op: str) -> Case:
    x = randn(8192, 8192)
    return Case((x,), {"ours": getattr(ops, op), "torch": getattr(reference, op)}, (2 * x.nbytes, 3 * x.nbytes))


def softplus_gate() -> Case:
    a, arms = randn(2**20, 64), {"ours": ops.softplus_gate, "torch": reference.softplus_gate}
    return Case((a, randn(64, dtype=torch.float32), randn(64, dtype=torch.float32)), arms, (3 * a.nbytes, 4 * a.nbytes))


def softmax(rows: int, width: int) -> Case:
    x, arms = randn(rows, width), {"ours": ops.softmax, "torch": reference.softmax, "liger": liger("softmax")}
    return Case((x,), arms, (2 * x.nbytes, 3 * x.nbytes))


def sparsemax(width: int) -> Case:
    x, arms = randn(4, 512, width, dtype=torch.float32), {"ours": ops.sparsemax, "torch": reference.sparsemax}
    if width in (1024, 8192, 32768):
        arms |= {"adasplash": peer("adasplash", "triton_sparsemax"), "entmax": peer("entmax", "sparsemax")}
    return Case((x,), arms, (2 * x.nbytes, 3 * x.nbytes))


def sdpa(backend: SDPBackend, causal: bool) -> Arm:
    def call(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    return call


def flex(length: int, first_key: Tensor | None, window: int | None, softcap: float | None) -> Arm:
    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = (key <= query) & (key > query - window) if window else key <= query
        return visible if first_key is None else visible & (key >= first_key[query])

    cap = (lambda score, *_: softcap * torch.tanh(score / softcap)) if softcap else None
    mask, call = functools.cache(lambda: create_block_mask(sees, None, None, length, length)), compiled(flex_attention)
    return lambda q, k, v: call(q, k, v, score_mod=cap, block_mask=mask(), enable_gqa=True)


def attention(
    batch: int,
    length: int,
    q_heads: int,
    kv_heads: int,
    size: int,
    window: int | None = None,
    softcap: float | None = None,
) -> Case:
    arms: dict[str, Arm] = {
        "ours": functools.partial(ops.attention, window=window, softcap=softcap),
        "flex": flex(length, None, window, softcap),
    }
    if not window and not softcap:
        arms |= {"cudnn": sdpa(SDPBackend.CUDNN_ATTENTION, True), "flash2": sdpa(SDPBackend.FLASH_ATTENTION, True)}
    work = 4 * batch * q_heads * size * sum(min(n + 1, window or length) for n in range(length))
    return Case(heads(batch, length, (q_heads, kv_heads, kv_heads), size), arms, operations=(work, work * 5 // 2))


def packed_attention() -> Case:
    lengths = WORKLOADS["training"]["llama1b-packed"]["lengths"]
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
    first_key = bounds[:-1].repeat_interleave(bounds.diff())
    ranges = torch.stack([first_key, bounds[1:].repeat_interleave(bounds.diff())], 1)[None]
    varlen = peer(
        "torch.nn.attention.varlen", "varlen_attn", bounds, bounds, max(lengths), max(lengths), window_size=(-1, 0)
    )
    arms: dict[str, Arm] = {
        "ours": functools.partial(ops.attention, key_ranges=ranges),
        "varlen": lambda *qkv: varlen(*(x.squeeze(0).transpose(0, 1) for x in qkv)).transpose(0, 1)[None],
    }
    work = 4 * 32 * 64 * sum(n * (n + 1) // 2 for n in lengths)
    return Case(heads(1, sum(lengths), (32, 32, 32), 64), arms, operations=(work, work * 5 // 2))


def decode(batch: int, keys: int, variants: bool = False) -> Case:
    q, k, v = (randn(batch, *shape, 128, grad=False) for shape in ((32, 1), (8, keys), (8, keys)))
    options: dict[str, Any] = (
        {"softcap": 50.0, "window": keys - 1, "sinks": randn(32, grad=False) - 8} if variants else {}
    )
    arms: dict[str, Arm] = {
        "ours": functools.partial(ops.decode_attention, **options),
        "cudnn": sdpa(SDPBackend.CUDNN_ATTENTION, False),
    }
    return Case((q, k, v), arms, (2 * k.nbytes,))


def causal_conv() -> Case:
    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return F.silu(F.conv1d(x.mT, weight[:, None], padding=3, groups=len(weight))[..., :-3]).mT

    x = randn(1, 8192, 8192)
    return Case((x, randn(8192, 4)), {"ours": ops.causal_conv, "torch": plain}, (2 * x.nbytes, 3 * x.nbytes))


def gated_delta_rule(rows: int) -> Case:
    """With Qwen3.5-4B's heads."""
    harness.let_fla_run()
    length, fla = 8192 // rows, peer("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")
    q, k = (F.normalize(randn(rows, length, 16, 128, grad=False), dim=-1).requires_grad_() for _ in range(2))
    g, beta = (randn(rows, length, 32, grad=False).sigmoid() for _ in range(2))
    inputs = q, k, (v := randn(rows, length, 32, 128)), (-0.1 * g.float()).requires_grad_(), beta.requires_grad_()
    arms: dict[str, Arm] = {"ours": ops.gated_delta_rule, "fla": lambda *given: fla(*given)[0]}
    return Case(inputs, arms, (2 * q.nbytes + 2 * v.nbytes, 4 * q.nbytes + 3 * v.nbytes))


def experts(tokens: int) -> Case:
    """With Qwen3-30B-A3B's sizes, and every weight trained."""

    def grouped(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        owners, order = chosen.flatten().sort()
        ends = torch.searchsorted(owners, torch.arange(128, device="cuda"), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // 8], gate_up.mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
        return (rows[order.argsort()].view(tokens, 8, -1) * weights[..., None]).sum(1)

    chosen = torch.rand(tokens, 128, device="cuda").topk(8).indices
    stacks = ((randn(128, *shape, grad=False) / 40).requires_grad_() for shape in ((1536, 2048), (2048, 768)))
    inputs, work = (randn(tokens, 2048), chosen, randn(tokens, 8), *stacks), 6 * chosen.numel() * 2048 * 768
    return Case(inputs, {"ours": ops.experts, "torch": grouped}, operations=(work, 2 * work))


def cross_entropy(weighted: bool = False, accuracy: bool = False) -> Case:
    logits, labels = randn(4096, 128256), torch.randint(128256, (4096,), device="cuda")
    weight = 0.5 + torch.rand(128256, device="cuda") if weighted else None

    def ours(logits: Tensor, labels: Tensor) -> Tensor:
        result = ops.cross_entropy(logits, labels, class_weight=weight, return_token_accuracy=accuracy)
        return result[0] if accuracy else result

    def plain(logits: Tensor, labels: Tensor) -> Tensor:
        if accuracy:
            (logits.argmax(-1) == labels).float().mean()
        return F.cross_entropy(logits.float(), labels, weight)

    def ligers(logits: Tensor, labels: Tensor) -> Tensor:
        result = liger("cross_entropy", weight, return_token_accuracy=accuracy)(logits, labels)
        return result.loss if accuracy else result

    arms: dict[str, Arm] = {"ours": ours, "torch": plain, "liger": ligers}
    return Case((logits, labels), arms, (logits.nbytes, 2 * logits.nbytes), in_place=(ligers,), upstream_is_one=True)


def linear_cross_entropy(size: int, vocabulary: int) -> Case:
    def plain(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy((hidden @ weight.T).float(), labels)

    weight = (randn(vocabulary, size, grad=False) * size**-0.5).requires_grad_()
    inputs = (randn(8192, size), weight, torch.randint(vocabulary, (8192,), device="cuda"))
    arms: dict[str, Arm] = {"ours": ops.linear_cross_entropy, "torch": plain, "compiled": compiled(plain)}
    work = 2 * 8192 * weight.numel()
    arms["liger"] = liger("fused_linear_cross_entropy")
    return Case(inputs, arms, operations=(work, 2 * work), both_passes_only=True)


def logprobs() -> tuple[Tensor, Tensor]:
    """A student's and a teacher's."""
    student, teacher = (randn(2048, 128256, grad=False).log_softmax(-1) for _ in range(2))
    return student.requires_grad_(), teacher


def kl_div() -> Case:
    log_q, log_p = logprobs()
    arms: dict[str, Arm] = {
        "ours": LigerKLDIVLoss(reduction="batchmean"),
        "torch": lambda x, y: F.kl_div(x.float(), y.float(), reduction="batchmean"),
        "liger": liger("kl_div", reduction="batchmean"),
    }
    return Case((log_q, log_p.exp()), arms, (2 * log_q.nbytes, 2 * log_q.nbytes))


def jsd() -> Case:
    def plain(log_q: Tensor, log_p: Tensor) -> Tensor:
        return (logprob_divergence(log_q, log_p, None, True, 0.5) / len(log_q)).to(log_q.dtype)

    inputs = logprobs()
    arms: dict[str, Arm] = {"ours": LigerJSD(), "torch": plain, "liger": liger("jsd")}
    return Case(inputs, arms, (2 * inputs[0].nbytes, 3 * inputs[0].nbytes), both_passes_only=True)


def linear_divergence(beta: float) -> Case:
    """A student with Llama 1B's head, and a teacher with Llama 8B's."""

    def plain(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Tensor:
        log_q, log_p = (
            (x @ w.T).float().log_softmax(-1) for x, w in ((hidden, weight), (teacher_hidden, teacher_weight))
        )
        return logprob_divergence(log_q, log_p, None, True, beta) / len(hidden)

    weight, teacher_weight = (randn(128256, size, grad=False) * size**-0.5 for size in (2048, 4096))
    inputs = randn(4096, 2048), weight.requires_grad_(), randn(4096, 4096, grad=False), teacher_weight
    arms: dict[str, Arm] = {"ours": functools.partial(ops.linear_divergence, beta=beta), "torch": plain}
    arms["liger"] = liger("fused_linear_jsd", jsd_beta=beta)
    work = 2 * 4096 * (weight.numel() + teacher_weight.numel()), 4 * 4096 * weight.numel()
    return Case(inputs, arms, operations=work, both_passes_only=True)


P = functools.partial
CASES: dict[str, Callable[[], Case]] = {
    "rope 4x4096, 32/8 of 128": rope,
    "rope_cached 16384, 32/8 of 128": P(serving, "rope_cached", [(32, 128), (8, 128)], 16384, 128, 2),
    "mla_rope_fp8 2048, 128 of 64+512": P(serving, "mla_rope_fp8", [(128, 64), (64,), (128, 512), (512,)], 2048, 64, 1),
    **{f"rms_norm {r}x{w}": P(rms_norm, r, w) for r, w in ((16384, 4096), (262144, 128))},
    **{f"layer_norm {r}x{w}": P(layer_norm, r, w) for r, w in ((65536, 1024), (32768, 1152))},
    **{f"{op} 8192x8192": P(glu, op) for op in ("swiglu", "geglu")},
    **{f"{op} 8192x8192": P(softplus, op) for op in ("softplus", "softplus2")},
    "softplus_gate 1048576x64": softplus_gate,
    **{f"softmax {r}x{w}": P(softmax, r, w) for r, w in ((16384, 1024), (4096, 32768), (2048, 131072), (8, 131072))},
    **{f"sparsemax 4x512x{2**n}": P(sparsemax, 2**n) for n in range(10, 16)},
    "attention causal 4x2048, 32/8 of 64": P(attention, 4, 2048, 32, 8, 64),
    "attention causal 2x4096, 32/8 of 128": P(attention, 2, 4096, 32, 8, 128),
    "attention softcap 1x4096, 8/4 of 256": P(attention, 1, 4096, 8, 4, 256, softcap=50.0),
    "attention window 512, 2x4096, 4/1 of 256": P(attention, 2, 4096, 4, 1, 256, window=512),
    "attention packed 8192, 32/32 of 64": packed_attention,
    **{
        f"decode_attention {b}x{n}, 32/8 of 128{', softcap, window, sinks' * variants}": P(decode, b, n, variants)
        for variants in (False, True)
        for b, n in ((1, 4096), (1, 65536), (32, 4096))
    },
    "causal_conv 8192x8192": causal_conv,
    **{f"gated_delta_rule {rows}x{8192 // rows}, 16/32 of 128": P(gated_delta_rule, rows) for rows in (1, 8)},
    "experts 4096x2048, 8 of 128 of 768": P(experts, 4096),
    "cross_entropy 4096x128256": cross_entropy,
    "cross_entropy class weights 4096x128256": P(cross_entropy, weighted=True),
    "cross_entropy accuracy 4096x128256": P(cross_entropy, accuracy=True),
    **{
        f"linear_cross_entropy 8192x{h}x{v}": P(linear_cross_entropy, h, v) for h, v in ((1024, 151936), (4096, 128256))
    },
    "kl_div 2048x128256": kl_div,
    "jsd 2048x128256": jsd,
    **{f"linear_divergence beta {b}, 4096x2048/4096x128256": P(linear_divergence, b) for b in (0.0, 0.5)},
}
