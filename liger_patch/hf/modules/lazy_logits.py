"""Logits that are computed only if something reads them.

The head returns a tensor that holds its inputs. Scalar steps on it, such as a softcap, are noted down; the fused loss
takes the inputs and the steps; any other use computes the values. Three rules keep it honest:

- Values come from a snapshot that has no graph. It owns a copy of the hidden states and the bias. The weight is too
  large to copy, so it is borrowed, and a checksum tells whether it is still the same.
- Gradients go through a real autograd node, and values are filled in below autograd, so the mode of the first read
  decides nothing. Only a tensor that has such a node keeps the graph alive.
- The tensor itself is hollow: code that goes around torch's hooks to its memory gets an error.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import DispatchKey, Tensor, nn
from torch._dynamo import symbolic_convert
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from liger_patch.engine.memory.saving import with_room
from liger_patch.hf.compat.provenance import home_of
from liger_patch.hf.modules.hollow import Hollow, hollow
from liger_patch.log import warn_once

Steps = tuple[tuple[Any, ...], ...]  # each is a tensor method's name, then its arguments
REMEDY = "or patch with fused_linear_cross_entropy=False to have them computed in the forward pass"

_FUSED = "liger_fused_loss"
_NO_MEMORY = f"outputs.logits have no memory of their own; use a clone, {REMEDY}"
_MISSES_THE_LOSS = f"a hook on outputs.logits misses the gradient of outputs.loss; call without labels, {REMEDY}"
_TOO_LATE = f"the head's weight changed before backward through outputs.logits; step afterwards, {REMEDY}"
_SCALAR_STEPS: dict[Any, str] = {
    **dict.fromkeys((torch.div, Tensor.div, Tensor.__truediv__), "div"),
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__), "mul"),
    **dict.fromkeys((torch.tanh, Tensor.tanh), "tanh"),
}
# These reach for the memory without passing through the dispatcher. One that is missing here raises.
_RAW_ACCESS = {
    getattr(Tensor, name, None)
    for name in (
        "numpy", "tolist", "data_ptr", "const_data_ptr", "storage", "untyped_storage", "is_shared", "share_memory_",
        "apply_", "map_", "map2_", "__array__", "__dlpack__", "__repr__", "__format__",
    )
}  # fmt: skip


class _Inputs(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class _Snapshot:
    """The head's inputs without their graph, and what tells whether the weight is still that of the forward pass."""

    inputs: _Inputs
    version: int
    checksum: Tensor
    of_a_parameter: bool  # any other weight, such as the copy made under FSDP, may have no owner but this

    def is_fresh(self) -> bool:
        weight = self.inputs.weight
        return self.version == _version(weight) and bool(_matches(weight, self.checksum))


@dataclass
class _Contents:
    """What logits share with their detached aliases: a snapshot until the first read, and the values from then on."""

    held: _Snapshot | Tensor
    steps: Steps

    def read(self) -> Tensor:
        if isinstance(held := self.held, _Snapshot):
            # Never an inference tensor, which could not give a view to a reader in another mode.
            with torch.inference_mode(False), torch.no_grad():
                if not held.is_fresh():
                    raise RuntimeError(
                        "outputs.logits are computed when first read, and the head's weight has changed since the "
                        f"forward pass; read them before the optimizer's step, {REMEDY}"
                    )
                held = self.held = with_room(_dense, *held.inputs, self.steps)
        return held


@dataclass
class Pending:
    """One tensor's share of lazy logits. `hidden`, `weight` and `bias` are there as long as `values` is None."""

    contents: _Contents
    attached: _Inputs | None = None  # the inputs with their graph, for the fused loss
    final: bool = False  # the loss has had them, so whatever follows is the caller's
    awaits_ddp: bool = False

    @property
    def steps(self) -> Steps:
        return self.contents.steps

    @property
    def values(self) -> Tensor | None:
        return held if isinstance(held := self.contents.held, Tensor) else None

    @property
    def snapshot(self) -> _Snapshot:
        assert isinstance(self.contents.held, _Snapshot)
        return self.contents.held

    @property
    def hidden(self) -> Tensor:
        return (self.attached or self.snapshot.inputs).hidden

    @property
    def weight(self) -> Tensor:
        return (self.attached or self.snapshot.inputs).weight

    @property
    def bias(self) -> Tensor | None:
        return (self.attached or self.snapshot.inputs).bias

    def then(self, *steps: tuple[Any, ...]) -> "Pending":
        """For a new tensor that is made from this one in the present mode."""
        contents = _Contents(self.snapshot, self.steps + steps)
        return replace(self, contents=contents, attached=self.attached if torch.is_grad_enabled() else None)

    def detached(self) -> "Pending":
        return Pending(self.contents, final=True)


def defer(head: Any, hidden: Tensor) -> Tensor:
    """What the linear layer `head` would return for `hidden`."""
    device, weight = hidden.device.type, head.weight
    cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
    hidden = hidden.to(torch.get_autocast_dtype(device) if cast else hidden.dtype, copy=True)
    bias = None if head.bias is None else head.bias.clone()
    bare = _Inputs(hidden.detach(), weight.detach(), None if bias is None else bias.detach())
    snapshot = _Snapshot(bare, _version(weight), _checksum(bare.weight), isinstance(weight, nn.Parameter))
    pending = Pending(_Contents(snapshot, ()), _Inputs(hidden, weight, bias), awaits_ddp=_ddp_will_clone())
    return _with_node(pending.then())


def _with_node(pending: Pending) -> Tensor:
    return _Defer.apply(pending.hidden, pending.weight, pending.bias, pending)


def _ddp_will_clone() -> bool:
    """With `find_unused_parameters`, which Trainer sets by default, DDP clones each output once its module returns."""
    if (ddp := DistributedDataParallel._get_active_ddp_module()) is None:
        return False
    return not ddp._static_graph_delay_allreduce_enqueued if ddp.static_graph else ddp.find_unused_parameters


def _is_ddps_turn() -> bool:
    """DDP clones in the forward of a Function. That turns forward-mode gradients off, which `no_grad` does not."""
    return not torch._C._is_fwd_grad_enabled() and not _ddp_will_clone()


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


def _checksum(weight: Tensor) -> Tensor:
    """Sums of bits, in one pass. Fused optimizers and writes through `.data` change a weight and not its version.

    Word i goes to sum i modulo a period that has no factor in common with a row's length. No two words of one row or
    of one column then meet, so their changes cannot cancel, as they would in a row's own sum when it is permuted.
    """
    flat = weight.flatten()
    packs = flat.nbytes % (8 * len(weight)) == 0 and flat.storage_offset() * flat.element_size() % 8 == 0
    words = flat.view(torch.int64 if packs else torch.int16)
    width = len(words) // len(weight)
    period = max(len(weight), width) + 1
    while math.gcd(period, width) > 1:
        period += 1
    whole = len(words) - len(words) % period
    return torch.cat([words[:whole].view(-1, period).sum(0, dtype=words.dtype), words[whole:]])


def _matches(weight: Tensor, checksum: Tensor) -> Tensor:
    if weight.untyped_storage().size() == 0:  # freed by whatever shards or offloads it
        return torch.tensor(False)
    return (_checksum(weight) == checksum).all()


def _dense(hidden: Tensor, weight: Tensor, bias: Tensor | None, steps: Steps) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))
        for name, *arguments in steps:
            logits = getattr(logits, name)(*arguments)
    return logits


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, pending: Pending) -> Tensor:
        ctx.save_for_backward(*pending.snapshot.inputs, pending.snapshot.checksum)
        ctx.set_materialize_grads(False)
        ctx.steps = pending.steps
        return LazyLogits(pending)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None, None
        if torch.is_grad_enabled():
            raise RuntimeError(f"create_graph=True cannot pass through outputs.logits; call without labels, {REMEDY}")
        try:
            hidden, weight, bias, checksum = ctx.saved_tensors
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                raise RuntimeError(f"{error}\nHere, {_TOO_LATE}") from None
            raise
        # Stock saves the cast weight and the tanh, where this forms them again from the weight as it is now.
        if weight.dtype != hidden.dtype or ("tanh",) in ctx.steps:
            torch._assert_async(_matches(weight, checksum), _TOO_LATE)
        with torch.inference_mode(False), torch.enable_grad():
            leaves: list[Any] = [
                x if x is None else x.detach().requires_grad_(need)
                for x, need in zip((hidden, weight, bias), ctx.needs_input_grad[:3], strict=True)
            ]
            _dense(leaves[0], leaves[1], leaves[2], ctx.steps).backward(upstream)
        return *(None if x is None else x.grad for x in leaves), None


class _Widen(torch.autograd.Function):
    """`.float()`, which accelerate calls on every output, without computing the values."""

    @staticmethod
    def forward(ctx: Any, logits: "LazyLogits", pending: Pending) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dtype = logits.dtype
        return LazyLogits(pending)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        return None if upstream is None else upstream.to(ctx.dtype), None


class LazyLogits(Hollow):
    pending: Pending

    @staticmethod
    def __new__(cls: type, pending: Pending) -> "LazyLogits":
        if isinstance(like := pending.contents.held, Tensor):
            shape, dtype = tuple(like.shape), like.dtype
        else:
            like, weight, _ = like.inputs
            shape, dtype = (*like.shape[:-1], len(weight)), torch.float32 if ("float",) in pending.steps else like.dtype
        logits: LazyLogits = hollow(cls, shape, dtype, like.device, _NO_MEMORY)
        logits.pending = pending
        return logits

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        _refuse_the_impossible(function, args, kwargs)
        if function in _RAW_ACCESS:
            plain = tree_map_only(LazyLogits, _read, args)
            result = function(*plain, **kwargs)
            return args[0] if result is plain[0] else result
        if args and isinstance(this := args[0], LazyLogits):
            if function in (Tensor.__deepcopy__, Tensor.__reduce_ex__):
                plain = _read(this).requires_grad_(this.requires_grad and this.is_leaf)
                return function(plain, {} if function is Tensor.__deepcopy__ else args[1])
            if function is Tensor.register_hook and not _is_a_frameworks(args[1]):
                warn_once(_MISSES_THE_LOSS)
            if function in (Tensor.detach_, torch.detach_):
                this.pending = this.pending.detached()
            elif this.pending.values is None and (lazy := _without_reading(function, *args, **kwargs)) is not None:
                return lazy
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator is torch.ops.aten.detach.default:
            with torch.inference_mode(torch.is_inference_mode_enabled() and args[0].is_inference()):
                return LazyLogits(args[0].pending.detached())
        # Inference mode hands over composite views whole. Taken apart, they share their base's version as usual.
        composite, has = DispatchKey.CompositeImplicitAutograd, operator.has_kernel_for_dispatch_key
        if operator.is_view and has(composite) and not has(DispatchKey.ADInplaceOrView):
            with torch.overrides.enable_reentrant_dispatch():
                return operator._op_dk(composite, *args, **kwargs)
        plain, options = tree_map_only(LazyLogits, _read, (args, kwargs))
        result = operator(*plain, **options)
        if operator._schema.is_mutable:
            for given, used in zip(tree_leaves((args, kwargs)), tree_leaves((plain, options)), strict=True):
                if isinstance(given, LazyLogits) and _placement(used) != _placement(_read(given)):
                    raise RuntimeError(f"outputs.logits cannot change shape in place; use a clone, {REMEDY}")
        return result

    @property
    def __tensor_flatten__(self) -> NoReturn:
        """torch.compile looks for this, and without it breaks the graph at each use. Where it may not, say why."""
        if getattr(getattr(symbolic_convert.tls, "current_tx", None), "one_graph", False):
            raise RuntimeError(f"fullgraph=True cannot trace outputs.logits; pass it a clone, {REMEDY}")
        raise AttributeError("__tensor_flatten__")


def _read(logits: LazyLogits) -> Tensor:
    """A new alias of the values, so that no reader can change their shape for the others."""
    return logits.pending.contents.read().detach()


def _is_a_frameworks(hook: Any) -> bool:
    """FSDP and DeepSpeed hook every output, to learn when the backward pass starts."""
    return home_of(getattr(hook, "func", hook)).startswith(("torch.", "deepspeed."))


def _placement(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.untyped_storage()._cdata


def _without_reading(function: Any, logits: LazyLogits, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The result of one of the few calls that an ordinary training step makes on unread logits, or None."""
    pending = logits.pending
    if kwargs or not all(type(x) in (int, float) for x in args):
        return None
    if function is Tensor.float:
        return logits if logits.dtype == torch.float32 else _Widen.apply(logits, pending.then(("float",)))
    if function in _SCALAR_STEPS and not pending.final:  # it may go around a node that only the model has seen
        return _with_node(pending.then((_SCALAR_STEPS[function], *args)))
    # Anyone else's clone has to outlast the optimizer's step.
    if function is Tensor.clone and pending.awaits_ddp and _is_ddps_turn():
        pending.awaits_ddp = False
        return LazyLogits(pending.then().detached())
    # Detached logits are often collected, and should not each keep a weight that is larger than they are.
    if function is Tensor.detach and not pending.snapshot.of_a_parameter and logits.nbytes < pending.weight.nbytes:
        _read(logits)
    return None


def _refuse_the_impossible(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if function == Tensor.data.__set__:  # type: ignore[attr-defined]
        raise RuntimeError(f"outputs.logits cannot be given new data; assign to a clone, {REMEDY}")
    inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    differentiates = function in (torch.autograd.grad, torch.autograd.backward)
    if function is Tensor.retain_grad or (differentiates and _misses_the_loss(args[0], inputs)):
        raise RuntimeError(f"the fused loss forms no gradient for outputs.logits; call without labels, {REMEDY}")


def mark_as_fused(loss: Tensor) -> Tensor:
    if loss.grad_fn is not None:
        loss.grad_fn.metadata[_FUSED] = True  # type: ignore[index]
    return loss


def _misses_the_loss(outputs: Any, inputs: Any) -> bool:
    """Whether a gradient is asked for lazy logits, and would lack the share of a fused loss, which goes around them."""
    if not any(isinstance(each, LazyLogits) for each in tree_leaves(inputs)):
        return False
    nodes, seen = [getattr(each, "grad_fn", None) for each in tree_leaves(outputs)], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
    return any(_FUSED in node.metadata for node in seen)
