"""Lazy logits against an ordinary tensor: the same values and gradients, or an error that names the option."""

import copy
import functools
import gc
import json
import pickle
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from liger_patch import patch
from liger_patch.hf.modules import lazy_logits
from tests.hf.models import assert_same, batch, gradients, results, tiny
from tests.support import BF16, DEVICE, FP32, ON_GPU

OPTION = "fused_linear_cross_entropy=False"
MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


@pytest.fixture(autouse=True)
def without_kernels(backend):
    backend("torch")


def small(family="llama"):
    return tiny(family, num_hidden_layers=1, **{"layer_types": ["full_attention"]} if family == "gemma2" else {})


@functools.cache
def prototypes(family):
    return small(family), patch(small(family))


def pair(family="llama"):
    """A stock model and a patched one."""
    return copy.deepcopy(prototypes(family))


class Cloned(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: 2 * upstream)


class World:
    """A model, one call's output, and the tensors that have been made from its logits."""

    def __init__(self, model, mode, autocast):
        self.model, self.weight, self.changed = model, model.lm_head.weight, False
        with MODES[mode](), torch.autocast(DEVICE, BF16, enabled=autocast):
            self.output = model(**batch(), output_hidden_states=True)
        self.tensors = [self.output.logits]

    def step(self, **options):
        before, self.weight.grad = self.weight.grad, self.weight.detach().sign()
        torch.optim.AdamW([self.weight], lr=0.1, **options).step()
        self.weight.grad = before

    def do(self, action, mode, index):
        x = self.tensors[-1 - index % len(self.tensors)]
        with MODES[mode]():
            if action in ON_TENSORS:
                self.tensors.append(ON_TENSORS[action](x))
            elif action in ON_THE_WEIGHT:
                self.changed = True
                ON_THE_WEIGHT[action](self)
            elif action in ON_THE_INPUT:
                # Stock's logits do not depend on this, and its gradients should not.
                if isinstance(self.output.logits, lazy_logits.LazyLogits):
                    with torch.inference_mode():
                        ON_THE_INPUT[action](self.output.hidden_states[-1])
            elif action == "backward":
                self.backward(x)
            elif not self.changed and self.output.loss.requires_grad:  # later, stock mixes two weights
                self.output.loss.backward(retain_graph=True)

    def backward(self, x):
        if x.requires_grad and not x.is_inference():
            x.backward(torch.linspace(0, 1, x.numel()).view(x.shape).to(x.device, x.dtype), retain_graph=True)


ON_TENSORS = {
    "detach": lambda x: x.detach(),
    "detach_": lambda x: x.detach_(),
    "data": lambda x: x.data,
    "float": lambda x: x.float(),
    "to": lambda x: x.to(FP32),
    "clone": lambda x: x.clone(),
    "clone in a Function": Cloned.apply,
    "contiguous": lambda x: x.contiguous(),
    "alias": lambda x: x[...],
    "slice": lambda x: x[:, :-1],
    "reshape": lambda x: x.reshape(len(x), -1),
    "chunk": lambda x: x.chunk(2, -1)[0],
    "scale": lambda x: x / 2,
    "tanh": torch.tanh,
    "square": lambda x: x * x,
    "cat": lambda x: torch.cat([x, x]),
    "leaf": lambda x: x.detach().requires_grad_(),
    "mul_": lambda x: x.mul_(0.5),
    "edit a view": lambda x: x.flatten()[::2].add_(1),
    "out": lambda x: torch.neg(x.detach().clone(), out=x.detach()),
    "unsqueeze_": lambda x: x.unsqueeze_(0),
    "tolist": lambda x: torch.tensor(x.tolist()).to(x.device, x.dtype),
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
}
ON_THE_WEIGHT = {
    "AdamW": lambda world: world.step(),
    "fused AdamW": lambda world: world.step(fused=True),
    "negate a row": lambda world: world.weight.data[3].neg_(),
    "roll the columns": lambda world: world.weight.data.copy_(world.weight.data.roll(4, 1)),
    "double the weight": lambda world: world.weight.detach().mul_(2),
}
ON_THE_INPUT = {
    "normalise the hidden states": lambda x: x.div_(x.norm(dim=-1, keepdim=True)),
    "zero the hidden states' data": lambda x: x.data.zero_(),
}
# Most calls read the logits, after which little can go wrong, so those that do not are drawn more often.
ACTIONS = st.one_of(
    st.sampled_from(list(ON_TENSORS)),
    st.sampled_from(["detach", "detach_", "data", "float", "leaf"]),
    st.sampled_from([*ON_THE_WEIGHT, *ON_THE_INPUT, "backward", "backward", "loss"]),
)
PROGRAMS = st.lists(st.tuples(ACTIONS, st.sampled_from(["grad", *MODES]), st.integers(0, 3)), min_size=1, max_size=7)


def observed(world):
    found = {}
    for index, x in enumerate(world.tensors):
        found[f"tensor {index} {x.dtype} {x.requires_grad=}"] = x.detach().clone().float()
        found[f"gradient {index}"] = x.grad if x.is_leaf else None
    return found | gradients(world.model)


@settings(max_examples=settings().max_examples * 12)
@given(st.sampled_from(["llama", "gemma2"]), st.sampled_from(["grad", *MODES]), st.booleans(), PROGRAMS)
@example("llama", "grad", False, [("slice", "inference", 0), ("tanh", "grad", 1), ("backward", "grad", 0)])
@example("llama", "inference", False, [("normalise the hidden states", "inference", 0)])
@example("llama", "inference", False, [("detach", "grad", 0), ("slice", "grad", 0)])
@example("llama", "grad", False, [("clone in a Function", "grad", 0), ("fused AdamW", "grad", 0)])
@example("gemma2", "grad", False, [("clone", "grad", 0), ("roll the columns", "grad", 0), ("backward", "grad", 0)])
@example("llama", "grad", True, [("clone", "grad", 0), ("AdamW", "grad", 0), ("backward", "grad", 0)])
def test_any_sequence_of_uses_gives_stocks_results_or_names_the_option(family, mode, autocast, program):
    stock, ours = (World(model, mode, autocast) for model in pair(family))
    for step in program:
        if ON_GPU and ours.changed and step[0] == "backward":
            return  # a failed assertion on the device would end the process
        # torch ignores this on an inference tensor, and cannot rebuild a subclass's view once its base has no graph.
        if step[0] == "detach_" and any(x._base is not None or x.is_inference() for x in stock.tensors):
            continue
        try:
            stock.do(*step)
        except (RuntimeError, IndexError):
            return
        try:
            ours.do(*step)
        except RuntimeError as error:
            assert OPTION in str(error) and (ours.changed or step[0] == "unsqueeze_")
            return
    try:
        expected = observed(stock)
    except RuntimeError:  # a view whose base was edited in another mode
        return
    try:
        found = observed(ours)
    except RuntimeError as error:
        assert OPTION in str(error) and ours.changed
    else:
        assert_same(found, expected, 0.08 if autocast else 1e-4)


def test_an_edit_under_inference_mode_is_noticed_by_autograd():
    for model in pair():
        logits = model(**batch()).logits
        loss = logits.square().sum()
        with torch.inference_mode():
            logits.flatten().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("shape", [(64, 32), (8, 48), (33, 7), (1, 4)])
def test_no_edit_within_a_row_or_a_column_escapes_the_checksum(shape, dtype):
    weight = torch.randn(shape, device=DEVICE).to(dtype)
    before = lazy_logits._checksum(weight)
    lines = [*((row, slice(None)) for row in range(shape[0])), *((slice(None), column) for column in range(shape[1]))]
    for line in lines:
        for edit in (torch.neg, lambda x: x.roll(4), lambda x: x.flip(0)):
            edited = weight.clone()
            edited[line] = edit(weight[line])
            assert torch.equal(lazy_logits._checksum(edited), before) == torch.equal(edited, weight)


def test_a_weight_whose_memory_was_freed_raises():
    model = pair()[1]
    logits = model(**batch()).logits
    model.lm_head.weight.untyped_storage().resize_(0)
    try:
        with pytest.raises(RuntimeError, match=OPTION):
            logits.sum()
    finally:
        model.lm_head.weight.data = torch.empty(0)


def test_a_hook_that_would_miss_the_loss_is_warned_of(caplog):
    pair()[1](**batch()).logits.register_hook(lambda gradient: 0 * gradient)
    assert "misses the gradient of outputs.loss" in caplog.text and OPTION in caplog.text


def test_an_edited_bias_changes_nothing():
    head, hidden = torch.nn.Linear(4, 6, device=DEVICE), torch.randn(3, 4, device=DEVICE)
    expected, logits = head(hidden), lazy_logits.defer(head, hidden)
    head.bias.data.add_(1)
    assert torch.equal(logits, expected)


KEPT = {
    "detach": lambda x: x.detach(),
    "detach_": lambda x: x.detach_(),
    "data": lambda x: x.data,
    "float, then detach": lambda x: x.float().detach(),
    "float without grad": torch.no_grad()(lambda x: x.float()),
}


@pytest.mark.parametrize("keep", KEPT)
def test_logits_without_a_gradient_keep_no_activations(keep):
    model, saved = pair("gemma2")[1], []

    def pack(x):
        saved.append(weakref.ref(alias := x.detach()))
        return alias

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.autocast(DEVICE, BF16):
        kept = KEPT[keep](model(**batch()).logits)
    assert kept.pending.values is None and saved and not any(each() is not None for each in saved)


def test_read_logits_let_go_of_the_heads_inputs():
    head = torch.nn.Linear(4, 6, device=DEVICE)
    logits = lazy_logits.defer(head, torch.randn(3, 4, device=DEVICE)).detach()
    inputs = [StorageWeakRef(x.untyped_storage()) for x in (logits.pending.hidden, head.weight)]
    del head
    gc.collect()
    assert not any(x.expired() for x in inputs)
    logits.sum()
    assert all(x.expired() for x in inputs)


def test_detached_logits_keep_no_copy_of_a_larger_weight():
    head = SimpleNamespace(weight=torch.randn(6, 4, device=DEVICE), bias=None)  # as under FSDP
    weight = StorageWeakRef(head.weight.untyped_storage())
    kept = lazy_logits.defer(head, torch.randn(3, 4, device=DEVICE)).detach()
    del head
    assert weight.expired() and kept.shape == (3, 6)


def test_deferring_waits_for_nothing():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in operator.tags
            return operator(*args, **kwargs or {})

    head, hidden = torch.nn.Linear(4, 6, device=DEVICE), torch.randn(3, 4, device=DEVICE)
    with Watch():
        lazy_logits.defer(head, hidden).tanh().backward(torch.ones(3, 6, device=DEVICE))
    assert head.weight.grad.any()


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(ON_GPU, reason="gloo serves the CPU")
@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph"])
def test_ddp_reads_no_logits_and_any_other_clone_does(option, process_group):
    stock, model = pair("gemma2")
    wrapped = DistributedDataParallel(model, **{option: True} if option else {})
    for mode in ("grad", "grad", "no_grad", "inference"):
        with MODES[mode]():
            output = wrapped(**batch())
            if mode == "grad":
                output.loss.backward()
            assert output.logits.pending.values is None
            assert type(Cloned.apply(output.logits)) is torch.Tensor
    with_logits = {"inputs": batch(), "loss_of": lambda output: output.loss + output.logits.square().mean()}
    ours = {name.removeprefix("module."): x for name, x in results(wrapped, **with_logits).items()}
    assert_same(ours, results(stock, **with_logits))


def z_loss(logits):
    return logits[:, :-1].float().logsumexp(-1).square().mean()


def tempered(logits):
    logits /= 2
    logits += 1
    logits *= 3
    logits -= 2
    return z_loss(logits)


@pytest.mark.parametrize("function", [z_loss, tempered])
def test_a_compiled_loss_runs_in_parts(function):
    torch.compiler.reset()
    (stock, model), graphs = pair(), []
    compiled = torch.compile(function, backend=lambda graph, _: (graphs.append(graph), graph)[1])
    ours = results(model, batch(), lambda output: output.loss + compiled(output.logits))
    assert_same(ours, results(stock, batch(), lambda output: output.loss + function(output.logits)))
    assert any("logsumexp" in graph.code for graph in graphs)


def test_a_loss_compiled_whole_names_the_option_and_takes_a_clone():
    torch.compiler.reset()
    output, whole = pair()[1](**batch()), functools.partial(torch.compile, fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=OPTION):
        whole(z_loss)(output.logits)
    assert whole(z_loss)(output.logits.clone()) == z_loss(output.logits)
    assert whole(lambda output: 2 * output.loss)(output) == 2 * output.loss


def test_every_method_and_every_reach_for_memory_works_or_raises():
    """In a process of its own, since a fault here is a crash. It stays on the CPU, where a bad argument only raises."""
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.hf.reaches"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    if not torch.backends.cuda.is_built():  # the words are then torch's own
        assert "Cannot access data pointer" in found["differ"].pop("to_dlpack")
    assert not found["differ"] and found["same"] > 1000
    in_place = {"resize_", "set_", "swapaxes_", "swapdims_", "transpose_", "unsqueeze_", "out of another shape"}
    assert set(found["refused"]) <= {*in_place, "to_dlpack", "as another's data"}
