"""The gated delta mixer of Qwen3.5 and Qwen3-Next: a short convolution, a recurrence, and a gated norm.

One matrix holds each token's q, k, v, its output gate z, and the projections b and a for beta and the decay. A token
outside its own range of keys is padding, whose row is cleared, and the range's start is that of its document.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_patch import kernels, reference
from liger_patch.engine.cache import RecurrentShape
from liger_patch.engine.linear import Group, Pending
from liger_patch.engine.run import Run, Unsupported, columns, copy_columns, interleaved
from liger_patch.ops.internal import KERNEL_DTYPES, LARGEST_DELTA_HEAD, MOST_TAPS

OPS = ("causal_conv", "gated_delta_rule", "softplus_gate")
# Its side outputs, for a cache: the convolution's inputs `[tokens, channels]`, and each row's last state.
INPUTS_AND_STATE = ("conv_inputs", "recurrent_state")
_SAVED = ("pairs", "factors", "updates", "states")  # by the recurrence


def real_tokens(ranges: Tensor) -> Tensor:
    """Those that lie within their own `ranges` `[B,S,2]`."""
    own = torch.arange(ranges.shape[1], device=ranges.device)
    return (ranges[..., 0] <= own) & (own < ranges[..., 1])


class Delta(NamedTuple):
    name: str
    inputs: Group  # qkv, z, b and a; or qkvz and ba, with the columns of each key head together
    out: Group
    conv: str
    a_log: str
    dt_bias: str
    gain: str  # of the gated norm
    eps: float
    key_heads: int
    key_size: int
    heads: int
    value_size: int

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.inputs, self.out

    @property
    def own(self) -> tuple[str, ...]:
        return self.conv, self.a_log, self.dt_bias, self.gain

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.inputs.names, *self.out.names, *self.own)

    @property
    def widths(self) -> list[int]:
        """Of qkv, z, b and a."""
        values = self.heads * self.value_size
        return [2 * self.key_heads * self.key_size + values, values, self.heads, self.heads]

    def remembers(self, run: Run, window: int | None) -> RecurrentShape:
        return RecurrentShape(
            run.tensors[self.conv].shape[2], self.widths[0], self.heads, self.key_size, self.value_size
        )

    def check(self, run: Run, hidden: int) -> None:
        (qkv, z, b, a), taps = self.widths, run.tensors[self.conv].shape[-1]
        if max(self.key_size, self.value_size) > LARGEST_DELTA_HEAD or not 0 < taps <= MOST_TAPS:
            raise Unsupported(f"the kernels take no heads of {self.key_size} by {self.value_size} with {taps} taps")
        fits = self.inputs.check(run, hidden) in (self.widths, [qkv + z, b + a]) and self.out.check(run, z) == [hidden]
        for name, shape in zip(self.own, ((qkv, 1, taps), (b,), (a,), (self.value_size,)), strict=True):
            x = run.tensors[name]
            fits = fits and x.shape == shape and x.dtype in KERNEL_DTYPES and x.is_contiguous()
        if not fits or self.heads % self.key_heads:
            raise Unsupported(f"the shapes of the weights of {self.name} do not fit together")

    def forward(self, run: Run, x: Tensor) -> Callable[[], Tensor]:
        conv, *_, gain = parameters = [run.tensors[name] for name in self.own]
        cached: Any = run.state
        if cached is not None and not cached.prompt:
            qkv, zba = self._for_one_token(run, x)
            y = kernels.delta.step(cached.slots, qkv, zba, parameters, self.key_size**-0.5, self.eps)
            return self.out.deferred(run, lambda: y)
        projected = run.save(f"{self.name}.projected", self._project(run, x))
        qkv, z, *_ = columns(projected, self.widths)
        mixed = kernels.conv.forward(qkv, conv, None, *self._rows(run, len(x)), "silu", *self._normalised)
        given, final = self._operands(run, run.save(f"{self.name}.mixed", mixed), projected), None
        if cached is not None:
            final = cached.after_prompt(qkv.unflatten(0, (run.rows, -1)))
        elif run.wanted:
            final = x.new_empty(run.rows, self.heads, self.key_size, self.value_size, dtype=torch.float32)
            run.outputs.update(zip(INPUTS_AND_STATE, (qkv, final), strict=True))
        heads = run.save(f"{self.name}.heads", x.new_empty(z.shape))
        saved = kernels.delta.forward_into(self._by_head(heads), final, given, None, run.keeps_activations)
        run.saved.update({f"{self.name}.{what}": each for what, each in zip(_SAVED, saved, strict=False)})
        return self.out.deferred(run, lambda: kernels.gated_norm.forward(heads, z, gain, self.eps))

    def backward(self, run: Run, dy: Tensor, needs_input: bool) -> tuple[Any, Pending]:
        names = "projected", "mixed", "heads", *_SAVED
        projected, mixed, heads, *saved = (run.saved.pop(f"{self.name}.{what}") for what in names)
        (conv, a_log, dt_bias, gain), dprojected = (run.tensors[name] for name in self.own), torch.empty_like(projected)
        (qkv, z, _, _), (dqkv, dz, db, da) = columns(projected, self.widths), columns(dprojected, self.widths)
        dgated, pending = self.out.backward(run, dy)  # the gated heads, once the next kernel has read it
        dheads, dgain = kernels.gated_norm.backward_into(dz, dgated, heads, z, gain, self.eps, pending is not None)
        if pending:
            pending(dgated)
        del dgated, heads, pending

        dmixed, (dinputs, dfinal) = torch.empty_like(mixed), map(run.output_gradients.get, INPUTS_AND_STATE)
        gradients, given = (*self._qkv(dmixed), da, db), self._operands(run, mixed, projected)
        dfinal = None if dfinal is None else dfinal.contiguous()
        trains = self.a_log in run.needs or self.dt_bias in run.needs
        dgate = kernels.delta.backward_into(gradients, None, self._by_head(dheads), dfinal, given, saved, trains)
        del dheads, saved
        settings = *self._rows(run, len(dy)), "silu", self._normalised, self.conv in run.needs
        dconv = kernels.conv.backward_into(dqkv, dmixed, dmixed, qkv, conv, None, *settings)
        del dmixed, gradients
        run.gradients[self.gain] = dgain
        if dconv is not None:
            run.gradients[self.conv] = kernels.conv.parameter_gradients(dconv, conv)[0]
        if dgate is not None:
            run.gradients[self.a_log] = dgate[: self.heads].to(a_log.dtype)
            run.gradients[self.dt_bias] = dgate[self.heads :].to(dt_bias.dtype)
        if dinputs is not None:
            dqkv.add_(dinputs)
        return self.inputs.backward(run, self._unproject(run, dprojected), needs_input)

    def reference(self, run: Run, x: Tensor) -> Tensor:
        (conv, a_log, dt_bias, gain), ranges = (run.tensors[name] for name in self.own), run.positions.ranges
        projected, starts = self.inputs.reference(run, x), None if ranges is None else ranges[..., 0]
        if self._is_interleaved:
            projected = torch.cat([each.flatten(1) for each in self._interleaved(projected)], 1)
        projected = projected.unflatten(0, (run.rows, -1))
        if ranges is not None:
            projected = projected * real_tokens(ranges)[..., None]
        qkv, z, b, a = projected.split(self.widths, 2)
        q, k, v = self._qkv(reference.causal_conv(qkv, conv[:, 0], None, starts, "silu"))
        q, k = (reference.unit_length(each) for each in (q, k))
        g, scale = reference.softplus_gate(a, a_log, dt_bias), self.key_size**-0.5
        heads, final = reference.gated_delta_rule(q, k, v, g, b.sigmoid(), starts, None, scale)
        run.outputs.update(zip(INPUTS_AND_STATE, (qkv.flatten(0, 1), final), strict=True))
        gated = reference.rms_norm(heads, gain, self.eps) * F.silu(self._by_head(z))
        return self.out.reference(run, gated.to(heads.dtype).reshape(len(x), -1))

    def _project(self, run: Run, x: Tensor) -> Tensor:
        projected = self.inputs.forward(run, x)
        if self._is_interleaved:
            parts, projected = self._interleaved(projected), torch.empty_like(projected)
            copy_columns(columns(projected, [each[0].numel() for each in parts]), parts)
        if run.positions.ranges is not None:
            kernels.documents.zero_padding(projected, run.positions.ranges)
        return projected

    def _unproject(self, run: Run, dprojected: Tensor) -> Tensor:
        if run.positions.ranges is not None:
            kernels.documents.zero_padding(dprojected, run.positions.ranges)
        if not self._is_interleaved:
            return dprojected
        parts = self._interleaved(out := torch.empty_like(dprojected))
        copy_columns(parts, columns(dprojected, [each[0].numel() for each in parts]))
        return out

    def _for_one_token(self, run: Run, x: Tensor) -> Sequence[Tensor]:
        """qkv, and the rest. The kernel for few rows takes one linear, or three of which two are alike."""
        if not self._is_interleaved:
            first, rest = self.inputs.first_and_rest
            zba = rest.forward(run, x)  # the smaller gains more from fetching its weights during the norm
            return first.forward(run, x), zba
        return [each.contiguous() for each in self._project(run, x).tensor_split(self.widths[:1], 1)]

    def _interleaved(self, projected: Tensor) -> list[Tensor]:
        (qkv, z, _, _), group = self.widths, self.heads // self.key_heads
        qkvz, ba = projected.tensor_split([qkv + z], 1)
        widths = [self.key_size] * 2 + [group * self.value_size] * 2
        return [*interleaved(qkvz, self.key_heads, widths), *interleaved(ba, self.key_heads, [group] * 2)]

    @property
    def _is_interleaved(self) -> bool:
        return len(self.inputs.linears) == 2

    @property
    def _normalised(self) -> tuple[int, int]:
        return 2 * self.key_heads, self.key_size

    def _rows(self, run: Run, tokens: int) -> tuple[Tensor | None, int]:
        """Where the documents start, and a row's length."""
        return None if run.positions.ranges is None else run.positions.ranges[..., 0], tokens // run.rows

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, self.value_size))

    def _qkv(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = mixed.split_with_sizes([self.key_heads * self.key_size] * 2 + [self.widths[1]], -1)
        return q.unflatten(-1, (self.key_heads, -1)), k.unflatten(-1, (self.key_heads, -1)), self._by_head(v)

    def _operands(self, run: Run, mixed: Tensor, projected: Tensor) -> Any:
        (_, _, b, a), gate = columns(projected, self.widths), (run.tensors[self.a_log], run.tensors[self.dt_bias])
        return kernels.delta.Operands(*self._qkv(mixed), a, b, *self._rows(run, len(mixed)), self.key_size**-0.5, *gate)
