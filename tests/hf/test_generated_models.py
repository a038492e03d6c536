"""Generated models, options and batches: the loss, the logits and every gradient are stock's."""

import collections
import copy
import dataclasses

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from liger_patch import patch, registry
from liger_patch.engine import batch as engine_batch
from liger_patch.engine.call import LayerCall
from tests.faults import stand_ins
from tests.hf.models import DENSE, VOCABULARY, gradients, tiny, with_lora
from tests.support import DEVICE, ON_GPU, tensor

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter takes its time over each


def mostly(usual, *others):
    """Several unusual choices at once would nearly always end on a slow path."""
    return st.sampled_from([usual] * (len(others) + 1) + list(others))


def changes(*pairs):
    return st.lists(st.sampled_from(pairs), max_size=3).map(dict)


_ON = ("padding_free", "cuda_graphs", "fused_linear_cross_entropy", "lora", "fast_generate", "softmax")
_IN_THE_LAYER = ("rope", "attention", "rms_norm", "swiglu")
options = st.just({}) | changes(
    ("padding_free", "always"), ("cross_entropy", True), *((name, False) for name in _ON + _IN_THE_LAYER)
)
adapters = changes(
    ("target_modules", ("q_proj", "v_proj")),
    ("target_modules", ("k_proj", "down_proj")),
    ("target_modules", ("up_proj", "lm_head")),
    ("target_modules", ("o_proj", "embed_tokens")),
    ("modules_to_save", ("lm_head",)),
    ("use_rslora", True),
    ("use_dora", True),
    ("bias", "all"),
).map(lambda given: {name: list(x) if isinstance(x, tuple) else x for name, x in given.items()})
PARTS = ("embed_tokens", "lm_head", "norm", "layers.0", "layers.1", "self_attn", "mlp", "k_proj", "gate_proj", "lora_A")
REENTRANT = {"use_reentrant": True}
checkpointing = mostly(None, {"use_reentrant": False}, REENTRANT)


@dataclasses.dataclass
class Batch:
    real: list  # a row of flags for each sequence
    mask: torch.dtype | None = torch.int64
    positions: list | None = None
    labels: str = "texts"
    embedded: str | None = None
    keywords: dict = dataclasses.field(default_factory=dict)

    def inputs(self):
        real, draws = torch.tensor(self.real).bool(), torch.Generator().manual_seed(3)
        tokens = torch.randint(2, VOCABULARY, real.shape, generator=draws)
        ignored = {
            "texts": ~real | (real.cumsum(1) == 1),
            "real tokens": ~real,
            "padding too": torch.zeros_like(real),
            "scattered": torch.rand(real.shape, generator=draws) < 0.5,
            "all ignored": torch.ones_like(real),
        }
        inputs = {
            "input_ids": None if self.embedded else tokens * real,
            "inputs_embeds": torch.randn(*real.shape, 32, generator=draws) if self.embedded else None,
            "attention_mask": None if self.mask is None else real.to(self.mask),
            "position_ids": None if self.positions is None else torch.tensor(self.positions),
            "labels": tokens.masked_fill(ignored[self.labels], -100) if self.labels in ignored else None,
        }
        inputs = {name: x.to(DEVICE) for name, x in inputs.items() if x is not None}
        if self.embedded == "trained":
            inputs["inputs_embeds"].requires_grad_()
        return inputs | self.keywords


@st.composite
def batches(draw):
    rows, length = draw(st.sampled_from([2, 3, 1])), draw(st.sampled_from([7, 12, 3, 17, 2, 1]))

    def each_row(strategy):
        return draw(st.lists(strategy, min_size=rows, max_size=rows))

    flags, counts = st.lists(st.integers(0, 1), min_size=length, max_size=length), st.integers(0, length)
    right = counts.map(lambda pads: [1] * (length - pads) + [0] * pads)
    left, full = right.map(lambda row: row[::-1]), st.just([1] * length)
    both = st.builds(lambda a, b: list(map(min, a, b)), left, right)
    layouts = {"right": right, "left": left, "none": full, "ones": full, "both": both, "holes": flags}
    layout = draw(st.sampled_from(["right", "none", *layouts]))
    real, positions = each_row(layouts[layout]), None
    match draw(mostly(None, "counted", "packed", "packed alike", "shifted")):
        case "counted":
            positions = (torch.tensor(real).cumsum(1) - 1).clamp(min=0).tolist()
        case "packed":
            positions = each_row(flags.map(_restarting))
        case "packed alike":
            positions = [_restarting(draw(flags))]
        case "shifted":
            positions = each_row(st.integers(0, 40).map(lambda first: list(range(first, first + length))))
    extras = changes(("num_items_in_batch", 11), ("num_items_in_batch", tensor(5)), ("output_hidden_states", True))
    return Batch(
        real,
        None if layout == "none" else draw(mostly(torch.int64, torch.bool, torch.float32, torch.int32)),
        positions,
        draw(mostly("texts", "real tokens", "padding too", "scattered", "all ignored", "none")),
        draw(mostly(None, "trained", "fixed")),
        draw(st.just({}) | extras) | draw(mostly({"use_cache": False}, {}, {"use_cache": True})),
    )


def _restarting(starts):
    positions = [0]
    for start in starts[1:]:
        positions.append(0 if start else positions[-1] + 1)
    return positions


def build(family, attention, **settings):
    if (family, attention) == ("gemma2", "sdpa"):
        settings["attn_logit_softcapping"] = None  # stock SDPA drops it, and we do not
    return tiny(family, attention, **HEADS | settings)


def freeze(model, part):
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.requires_grad_(False)


def outcome(model, batch):
    """The loss, the outputs at real positions, and each gradient or None."""
    model.zero_grad()
    inputs, real = batch.inputs(), tensor(batch.real).bool()
    output = model(**inputs)
    loss = output.loss if "labels" in inputs else output.logits[real].float().logsumexp(1).sum() / real.numel()
    if loss.requires_grad:
        loss.backward()
    found = {"loss": loss.detach(), "logits": output.logits.detach()[real]}
    found |= {f"hidden state {i}": x.detach()[real] for i, x in enumerate(output.hidden_states or ())}
    embedded = {"inputs_embeds": inputs["inputs_embeds"].grad} if batch.embedded else {}
    return found | {f"gradient of {name}": x for name, x in (gradients(model) | embedded).items()}


def assert_matches(ours, stock):
    """For fp32. Some gradients are zero but for rounding, as q's is with one key, so the largest one sets a floor."""
    assert describe(ours) == describe(stock)
    sizes = {name: x.nan_to_num().norm().item() for name, x in stock.items() if x is not None}
    floor = 1e-6 * max((size for name, size in sizes.items() if name.startswith("gradient")), default=0)
    for name, size in sizes.items():
        assert torch.equal(ours[name].isnan(), stock[name].isnan()), name  # the mean over no labels is NaN
        error = (ours[name] - stock[name]).nan_to_num().norm()
        assert error <= 1e-4 * size + floor, f"{name}: off by {error:.2g} in {size:.2g}"


def describe(found):
    return {name: None if x is None else (x.dtype, x.shape) for name, x in found.items()}


def count_paths(monkeypatch):
    """How often a fused layer has run or been captured, and how often padding was dropped."""
    counts = collections.Counter()

    def counted(name, function):
        return lambda *args: (counts.update([name] * (not registry.wants_references())), function(*args))[1]

    monkeypatch.setattr(LayerCall, "forward", counted("fused", LayerCall.forward))
    monkeypatch.setattr(engine_batch.Batch, "drop_padding", counted("padding-free", engine_batch.Batch.drop_padding))
    return counts


def spare_the_interpreter(monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("LIGER_PATCH_BACKEND", "torch")
        stand_ins.install(monkeypatch)


@dataclasses.dataclass
class Case:
    family: str
    batch: Batch
    attention: str = "sdpa"
    config: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    lora: dict | None = None
    frozen: tuple = ()
    checkpointing: dict | None = None
    training: bool = True
    calls: int = 2  # graphs start with the second


cases = st.builds(
    Case,
    st.sampled_from(DENSE),
    batches(),
    st.sampled_from(["sdpa", "eager"]),
    st.just({}) | changes(("tie_word_embeddings", True), ("attention_bias", True), ("use_cache", False)),
    options,
    st.none() | adapters,
    st.just(()) | st.lists(st.sampled_from(PARTS), max_size=3).map(tuple),
    checkpointing,
    mostly(True, False),
    st.sampled_from([2, 1]),
)


def assert_case_as_stock(case):
    stock = build(case.family, case.attention, **case.config)
    model = patch(copy.deepcopy(stock), **case.options)
    if case.lora is not None:
        stock, model = (with_lora(each, **copy.deepcopy(case.lora)) for each in (stock, model))
    for each in (stock, model):
        each.train(case.training)
        if case.checkpointing:
            each.gradient_checkpointing_enable(case.checkpointing)
        for part in case.frozen:
            freeze(each, part)
    for _ in range(case.calls - 1):
        model(**case.batch.inputs())
    assert_matches(outcome(model, case.batch), outcome(stock, case.batch))


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's and torch's, about tied weights and frozen inputs
@pytest.mark.parametrize("on", ["kernels", "references"])
def test_generated_cases(on, replays, launched, monkeypatch):
    """The references are faster than the interpreter, and so get more cases."""
    if on == "references":
        spare_the_interpreter(monkeypatch)
    paths, count = count_paths(monkeypatch), hypothesis.settings().max_examples

    @hypothesis.settings(max_examples=count // 4 if on == "kernels" else 2 * count)
    @hypothesis.example(Case("qwen3", Batch([[1, 1, 1], [1, 1, 0]])))
    @hypothesis.given(cases)
    def run(case):
        hypothesis.assume(not (case.training and case.checkpointing == REENTRANT and case.batch.embedded == "fixed"))
        assert_case_as_stock(case)

    run()
    assert paths["fused"] and paths["padding-free"] and {"forward", "backward"} <= set(replays)
    assert bool(launched) == (ON_GPU or on == "kernels")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reentrant_checkpoint_whose_input_needs_no_gradient(monkeypatch):
    """The generated cases pass over it. Stock loses its layers' gradients there, and fused layers keep them."""
    spare_the_interpreter(monkeypatch)
    batch, model = Batch([[1, 1, 1]], embedded="fixed", keywords={"use_cache": False}), patch(build("qwen3", "sdpa"))
    model.train().gradient_checkpointing_enable(REENTRANT)
    assert_matches(outcome(model, batch), outcome(build("qwen3", "sdpa"), batch))
