"""`activation_memory`, beside the same model with the option off."""

import copy
import functools
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch

from liger_patch import kernels, patch, report, unpatch
from liger_patch.engine.blocks import tiled
from liger_patch.engine.layer import Layer
from liger_patch.engine.memory import free, keeping, offloading
from liger_patch.hf.plan import memory
from liger_patch.hf.plan.state import state_of
from liger_patch.ops import _linear_cross_entropy
from tests.hf import test_experts, test_gemma4, test_hybrids
from tests.hf.models import assert_same, batch, gradients, padded, results, tiny, with_lora
from tests.hf.test_shared_prefix import rows
from tests.stacks.test_qlora import load as load
from tests.support import BF16, DEVICE, exhaustive, randint

GIB = 2**30
MODELS = {
    "dense": lambda: tiny("gemma3_text"),
    "lora with dropout": lambda: with_lora(tiny(), lora_dropout=0.25),
    "hybrid": test_hybrids.tiny,
    "experts": lambda: test_experts.tiny("qwen2_moe", output_router_logits=True),
    "shared keys": test_gemma4.tiny,
    "bf16": lambda: with_lora(tiny("qwen3").to(BF16)),
    "dora": lambda: with_lora(tiny(), use_dora=True, lora_dropout=0.25),
    "adapted experts": test_experts.adapted,
    "experts in bf16": lambda: test_experts.tiny().to(BF16),
    "parallel experts": lambda: test_experts.tiny("gemma4_text", output_router_logits=False),
    "sinks": lambda: test_experts.tiny("gpt_oss"),
}
each_model = pytest.mark.parametrize("kind", [*list(MODELS)[:5], *exhaustive(*list(MODELS)[5:])])


def checkpointed(stock, setting, **options):
    model = patch(copy.deepcopy(stock).train(), activation_memory=setting, strict=True, **options)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def seeded(model, inputs):
    torch.manual_seed(5)
    return results(model, inputs)


def assert_equal(ours, expected):
    """Bit for bit, but for the embedding's gradient on a GPU, which torch sums in no fixed order."""
    assert ours.keys() == expected.keys()
    for name in [name for name, x in expected.items() if not (ours[name] is x or torch.equal(ours[name], x))]:
        assert DEVICE == "cuda" and "embed_tokens" in name, name
        assert (ours[name] - expected[name]).float().norm() < 0.01 * expected[name].float().norm()


def state(model):
    return state_of(model.get_decoder())


def kept_now(model):
    return sum(each.nbytes for each in state(model).memory.holders)


def layer_bytes(stock):
    model = checkpointed(stock, "auto")
    model(**batch())
    return state(model).held.nbytes // state(model).held.layers


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(offloading, "PAGE_BYTES", 1024)
    monkeypatch.setattr(offloading, "HOST_MARGIN", 0)
    monkeypatch.setattr(offloading, "_idle_pages", {})
    yield
    gc.collect()  # or a page of this size could come back later


@pytest.fixture(autouse=True)
def device(monkeypatch, request):
    """A device with `free` bytes, and no margin. A test that needs a GPU gets the real one."""
    found = SimpleNamespace(free=8 * GIB)
    if "gpu" not in request.keywords:
        monkeypatch.setattr(free, "on_device", lambda device: (found.free, 0))
    return found


@pytest.fixture
def recomputed(monkeypatch, fused):
    """How many layers have been recomputed, and how many attentions."""
    counts, forward, attend = SimpleNamespace(layers=0, attentions=0), Layer.forward, kernels.attention.forward

    def layer(self, run, *args):
        counts.layers, counts.inside = counts.layers + run.recomputed, run.recomputed
        return forward(self, run, *args)

    def attention(*args):
        counts.attentions += counts.inside
        return attend(*args)

    monkeypatch.setattr(Layer, "forward", layer)
    monkeypatch.setattr(kernels.attention, "forward", attention)
    return counts


def fail_once(monkeypatch, owner, name, at):
    """Its call number `at` runs out of memory, after it has done its work."""
    calls, function = [], getattr(owner, name)

    def failing(*args):
        result, _ = function(*args), calls.append(None)
        if len(calls) == at:
            raise torch.OutOfMemoryError("out of memory")
        return result

    monkeypatch.setattr(owner, name, failing)


@each_model
def test_each_policy_on_each_block(kind, recomputed, monkeypatch):
    stock, inputs = MODELS[kind](), padded((14, 6))
    expected, layers = seeded(checkpointed(stock, None), inputs), recomputed.layers
    recomputed.layers = recomputed.attentions = 0
    assert_equal(seeded(model := checkpointed(stock, "auto"), inputs), expected)
    assert (recomputed.layers, report(model)["activation_memory"].modules) == (0, layers)

    monkeypatch.setattr(keeping.Budget, "_is_overdrawn", lambda self: any(x.is_whole for x in self.kept.values()))
    assert_equal(seeded(model, inputs), expected)
    assert (recomputed.layers, recomputed.attentions) == (layers, 0)

    tiles, make = [], tiled._tiles
    monkeypatch.setattr(tiled, "TOKENS", 16)
    monkeypatch.setattr(tiled, "_tiles", lambda *args: (tiles.append(each) or each for each in make(*args)))
    found = seeded(model := checkpointed(stock, "offload"), inputs)
    assert_same(found, expected, 2e-2 if "bf16" in kind else 2e-4)
    assert len(tiles) >= 4 * layers and report(model)["activation_memory"].modules == layers - 1


def test_qlora(load, recomputed, monkeypatch):
    monkeypatch.setattr(tiled, "TOKENS", 16)
    models = [patch(with_lora(load()).train(), strict=True, activation_memory=x) for x in (None, "auto", "offload")]
    for model in models:
        model.gradient_checkpointing_enable()
    off, kept, offloaded = (results(model, padded()) for model in models)
    assert_equal(kept, off)
    assert_same(offloaded, off)
    assert recomputed.layers == 4 and [report(each)["activation_memory"].modules for each in models[1:]] == [2, 1]


def test_a_number_is_spent_on_attention_first_and_decided_for_each_batch(recomputed):
    stock = tiny(num_hidden_layers=3)
    model = checkpointed(stock, (limit := 1.6 * layer_bytes(stock)) / GIB)
    assert_equal(results(model, batch()), results(checkpointed(stock, None), batch()))
    assert (recomputed.layers, recomputed.attentions) == (2 + 3, 0 + 3) and state(model).held.nbytes <= limit
    assert "kept 1 of 3 layers whole and attention's outputs of 2 more" in str(report(model))
    model(**padded((7, 4)))
    assert state(model).held.whole == 3
    model = checkpointed(stock, 0)
    model(**batch())
    assert report(model)["activation_memory"].modules == 0


@pytest.mark.parametrize("setting", ["auto", "offload"])
def test_two_passes_before_two_backward_passes(setting, fused):
    def twice(model):
        loss = model(**rows()).loss - 0.3 * model(**batch("packed")).loss
        loss.backward(retain_graph=True)
        loss.backward()
        return gradients(model)

    assert_equal(twice(model := checkpointed(tiny(), setting)), twice(checkpointed(tiny(), None)))
    assert report(model)["activation_memory"].modules


def test_passes_share_the_limit_and_nothing_outlives_its_use(fused):
    model = checkpointed(tiny(), (limit := 3 * layer_bytes(tiny())) / GIB)
    losses = [model(**batch()).loss for _ in range(3)]
    assert 0.8 * limit < kept_now(model) <= limit
    losses[0].backward()
    assert 0 < kept_now(model) <= limit / 3
    del losses[1:]
    assert kept_now(model) == 0


def test_a_later_pass_takes_back_the_room_that_it_needs(device, fused):
    model = checkpointed(tiny(), "auto")
    first = model(**batch()).loss
    assert kept_now(model)
    device.free = 0
    second = model(**batch()).loss
    assert kept_now(model) == 0 and torch.equal(first, second)


def test_room_is_left_for_the_optimizer_the_gradients_and_the_loss(device, fused):
    model, size = checkpointed(tiny(), "auto"), layer_bytes(tiny())
    trained = sum(x.numel() for x in model.model.layers.parameters())
    loss = 64 * (28 * memory.LOGIT_BYTES + 32 * memory.HEAD_BYTES)
    device.free = loss + 2 * 28 * 32 * 4 + trained * 4 + (1.1 + keeping.WORKING_LAYERS) * size
    wholes = []  # the second layer fits only in the room of the first one's gradients
    for lacking in (0, 0, 0.3 * size):
        device.free -= lacking
        results(model, batch())
        wholes.append(state(model).held.whole)
    assert wholes[0] == 0 and wholes[1] == 2 and wholes[2] < 2


@pytest.mark.parametrize(
    ("owner", "name", "at"),
    [(kernels.residual, "add", 4), (_linear_cross_entropy, "sweep", 1), (kernels.glu, "backward_joined", 1)],
    ids=["forward", "loss", "backward"],
)
def test_a_shortage_frees_what_was_kept(owner, name, at, recomputed, monkeypatch):
    stock = with_lora(tiny(), lora_dropout=0.25)
    model, expected = checkpointed(stock, "auto"), seeded(off := checkpointed(stock, None), batch())
    fail_once(monkeypatch, owner, name, at)
    assert_equal(seeded(model, batch()), expected)
    assert recomputed.layers == 4
    fail_once(monkeypatch, owner, name, at)
    with pytest.raises(torch.OutOfMemoryError):
        seeded(off, batch())


@pytest.mark.parametrize("whole", [1, *exhaustive(2)])
def test_graphs_keep_their_first_layers(whole, replays, device):
    stock = with_lora(tiny(), lora_dropout=0.25)
    off, model = (checkpointed(stock, setting) for setting in (None, "auto"))
    for each in (off, model):
        each(**batch())
    size = state(model).memory.bytes_per_token[0] * (128 if DEVICE == "cuda" else 32)
    device.free = (whole + 0.9) * size / keeping.GRAPHS_SHARE
    assert_equal(seeded(model, batch()), expected := seeded(off, batch()))
    (layers,) = state(model).graphs.captured[0].sizes.values()
    assert [each.call.recompute for each in layers] == [False, whole == 1]
    assert report(model)["activation_memory"].modules == whole
    device.free = 0
    assert_equal(seeded(model, batch()), expected)
    assert kept_now(model) == 0 and replays == ["forward", "backward"] * 3


def test_offloading_saves_one_input_and_reuses_its_pages(replays):
    stock = tiny(num_hidden_layers=4).train()
    model, expected = (
        patch(copy.deepcopy(stock), activation_memory="offload"),
        results(checkpointed(stock, None), batch()),
    )
    inputs = []
    for layer in model.model.layers:
        layer.register_forward_hook(lambda _, __, out: inputs.append(out.grad_fn.saved_tensors[0].numel()))
    for _ in range(2):
        assert_equal(results(model, batch()), expected)
        (pages,) = offloading._idle_pages.values()
        assert len(pages) == 3 * 4 and (DEVICE == "cpu" or all(each.is_pinned() for each in pages))
    assert inputs == [0, 0, 0, 28 * 32] * 2 and not replays
    assert "the inputs of 3 of 4 layers went to the host" in str(report(model))
    unpatch(model)
    assert not offloading._idle_pages


def test_too_little_host_memory_raises_before_any_layer(fused, monkeypatch):
    model = checkpointed(tiny(num_hidden_layers=3), "offload")
    monkeypatch.setattr(free, "on_host", lambda: 7 * 1024)
    with pytest.raises(MemoryError, match=r"host memory for 28 tokens .* at most about 24 tokens"):
        model(**batch())
    assert not fused
    model(**padded((12, 12), length=12)).loss.backward()


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "900", "a/memory.current": "700"}, 200),
        ("0::/", {"memory.max": "900", "memory.current": "700", "memory.stat": "anon 9\ninactive_file 50"}, 250),
        ("4:memory:/gone", {"memory/memory.limit_in_bytes": "900", "memory/memory.usage_in_bytes": "600"}, 300),
        ("0::/", {"memory.max": "90000", "memory.current": "700"}, 2048),
    ],
)
def test_the_host_has_what_its_cgroups_allow(group, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(free, "PROC", tmp_path)
    monkeypatch.setattr(free, "CGROUPS", tmp_path)
    assert free.on_host() is None
    for name, text in (files | {"self/cgroup": group, "meminfo": "MemTotal: 9 kB\nMemAvailable: 2 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free.on_host() == expected


def test_the_report_says_when_it_would_help_or_did_nothing(device, fused):
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    assert "activation_memory" not in str(report(patch(tiny())))
    assert "activation_memory='auto'" in str(report(model := checkpointed(tiny(), None)))
    device.free = 0
    assert "activation_memory" not in str(report(model))
    (model := patch(tiny().train(), activation_memory="auto"))(**batch())
    assert "takes plain gradient checkpointing" in report(model)["activation_memory"].notes[0]
    model = pickle.loads(pickle.dumps(patch(tiny().train(), activation_memory="offload")))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        model(**batch()).loss.backward()
    assert "saved-tensor hooks" in report(model)["activation_memory"].notes[0]


def test_the_report_tells_of_training_after_a_reference_pass():
    model = checkpointed(tiny(), "auto")
    model(**batch())
    held = state(model).held
    with torch.no_grad():
        model(**batch())
    assert state(model).held == held and held.whole == 2


@pytest.mark.parametrize("value", [True, False, [4], "all", "4", -1, float("nan"), float("inf")], ids=repr)
def test_bad_values(value):
    with pytest.raises(
        TypeError if isinstance(value, bool | list) else ValueError, match="'offload', or a number of GiB"
    ):
        patch(tiny(), activation_memory=value)


def large(setting):
    """Copies and allocations of a size at which a race or a shortage shows."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "head_dim": 64}
    model = checkpointed(tiny(**sizes).to(BF16), setting, cuda_graphs=False)
    torch.manual_seed(0)
    tokens = randint(64, 32, 1024)
    return model, {"input_ids": tokens, "labels": tokens}


def peak_and_results(model, inputs):
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), results(model, inputs)
    return torch.cuda.max_memory_allocated() - before, found


@pytest.mark.gpu
def test_offloading_lowers_the_peak(monkeypatch):
    monkeypatch.setattr(offloading, "PAGE_BYTES", 2**22)
    monkeypatch.setattr(tiled, "TOKENS", 2**15)
    (peak, expected), (model, inputs) = peak_and_results(*large(None)), large("offload")
    for _ in range(3):
        assert_equal(results(model, inputs), expected)
    monkeypatch.setattr(tiled, "TOKENS", 1024)
    assert peak_and_results(*large("offload"))[0] < 0.9 * peak


@pytest.mark.gpu
@pytest.mark.parametrize("deceived", [False, True])
def test_a_batch_that_fits_with_recomputation_still_fits(deceived, monkeypatch, request):
    (peak, expected), (model, inputs) = peak_and_results(*large(None)), large("auto")
    assert_equal(results(model, inputs), expected)
    ample = state(model).held
    assert ample.whole == 8
    model.zero_grad()
    gc.collect()
    torch.cuda.empty_cache()
    if deceived:
        monkeypatch.setattr(free, "on_device", lambda device: (64 * GIB, 0))
    request.addfinalizer(functools.partial(torch.cuda.set_per_process_memory_fraction, 1.0))
    allowed = torch.cuda.memory_reserved() + peak + ample.nbytes // 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    assert_equal(results(model, inputs), expected)
    assert state(model).held.whole < 8 or state(model).memory.ran_short
