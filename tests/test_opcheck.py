"""What torch.compile is told of each operator is true: what it writes to, and the form of its outputs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from liger_patch import ops
from tests import calls
from tests.support import BF16, DEVICE, LAYOUTS, randn, tensor

TOKENS = 5
# Optional arguments that are written to, or that change what an operator returns.
OPTIONS = {
    "linear_cross_entropy": lambda: {"bias": randn(512, dtype=BF16), "reduction": "none"},
    "linear_divergence": lambda: {"bias": randn(512, dtype=BF16), "beta": 0.5, "reduction": "none"},
    "token_logprobs": lambda: {"bias": randn(512, dtype=BF16), "return_entropy": True},
    "decode_attention": lambda: {"splits": 2},
    "decode_attention_partials": lambda: {"splits": 2},
    "softmax": lambda: {"dim": 0, "dtype": torch.float32},
    "sparsemax": lambda: {"dim": 0},
    "rope_cached": lambda: {
        "v": randn(TOKENS, 2, 64, dtype=BF16, grad=False),
        "k_cache": torch.zeros(8, 2, 64, dtype=BF16, device=DEVICE),
        "v_cache": torch.zeros(8, 2, 64, dtype=BF16, device=DEVICE),
        "slots": tensor([0, -1, 2, 3, 99]),  # the last one sets a bit of `errors`
        "errors": tensor([0], torch.int32),
    },
    "mla_rope_fp8": lambda: {"errors": tensor([0], torch.int32)},
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "liger_patch":
            # Copies, from before any write. Gradients belong to the Function around the operator.
            self.calls.append((operator, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)))
        return operator(*args, **kwargs or {})


def operator_calls(op, arguments, **options):
    """The operators that both passes of `op` call when compiled, each with its arguments."""
    with pytest.MonkeyPatch.context() as patches, Recorder() as recorder:
        patches.setattr(torch.compiler, "is_compiling", lambda: True)
        calls.both_passes(getattr(ops, op), *arguments, **options)
    return recorder.calls


@pytest.fixture(autouse=True)
def _fp8_can_be_compared(monkeypatch):
    """opcheck looks for writes with torch.allclose, which has no FP8 form."""
    allclose = torch.allclose

    def widening(*tensors, **options):
        return allclose(*(x.float() if x.element_size() == 1 else x for x in tensors), **options)

    monkeypatch.setattr(torch, "allclose", widening)


def test_every_operator_passes_and_none_is_left_out():
    checked = set()
    for op, make in calls.ARGUMENTS.items():
        # opcheck runs an operator many times, and the interpreter takes its time over each head.
        arguments = [x[:1, ::2] if "attention" in op else x for x in make(TOKENS, BF16)]
        for operator, args in operator_calls(op, arguments):
            if operator.name() not in checked:
                torch.library.opcheck(operator, args)
                checked.add(operator.name())
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("liger_patch::")}
    assert checked and checked == registered, "each operator needs a call in tests/calls.py that reaches it"


@pytest.mark.parametrize("op", calls.ARGUMENTS)
def test_the_fakes_hold_for_permuted_inputs_and_with_options(op):
    arguments = [
        LAYOUTS["permuted" if x.dim() > 2 else "transposed"](x.detach()).requires_grad_(x.requires_grad)
        if x.dim() > 1
        else x
        for x in calls.ARGUMENTS[op](TOKENS, BF16)
    ]
    for operator, args in operator_calls(op, arguments, **OPTIONS.get(op, dict)()):
        torch.library.opcheck(operator, args, test_utils=("test_schema", "test_faketensor"))
