"""The blocks, linears and options beyond a dense model's, on batches that differ between the ranks in size and kind."""

import contextlib
import warnings
from functools import partial

import peft
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from liger_patch import patch, report
from tests.hf import test_experts, test_families, test_hybrids, test_shared_prefix, test_vision_language
from tests.hf.models import padded, with_lora
from tests.stacks.common import assert_as_accurate, assert_same_run, small, watch
from tests.stacks.ranks.common import in_turn, saved_on_each_rank, under_ddp, under_fsdp
from tests.support import BF16, DEVICE, FP32

RATE = 0.02  # a hybrid's second step would magnify the rounding of a larger first one


def uneven():
    """Two padded rows, and one row that has no padding to drop. With the tokens that a layer should get."""
    return [(padded((11, 6)), 17), (padded((7,), length=7), 7)]


@contextlib.contextmanager
def views_returned():
    """FSDP's warnings of a unit that returns a view."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield (found := set())
    found.update(str(each.message).partition(". ")[0] for each in warned if "returned a view" in str(each.message))


def compare(under, build, batches=None, kernels=(), options=None, exact=None, **settings):
    """Each layer must run fused, on just the tokens that go with its batch, and launch `kernels`."""
    inputs, tokens = zip(*in_turn(*batches or uneven()), strict=True)
    way = getattr(under, "keywords", {})
    with views_returned() as views_of_stock:
        stock, model = under(build(), inputs, RATE, **settings), patch(build(), **options or {})
    with watch() as seen, views_returned() as views:
        ours = under(model, inputs, RATE, **settings)
    if way.get("half"):
        assert_as_accurate(ours, stock, under_ddp((exact or build)(), inputs, RATE))
    else:
        assert_same_run(ours, stock)
    seen.assert_fused()
    assert views <= views_of_stock, views
    found, layers = report(model), model.config.get_text_config().num_hidden_layers
    passes = layers * (2 if way.get("activation_checkpointing") else 1)
    assert seen.layers == [count for count in tokens for _ in range(passes)] and seen.kernels >= set(kernels), seen
    assert (found["layer"].implementation, found["layer"].modules) == ("triton", layers), found
    assert (found["loss"].op, found.computed_tokens) == ("linear_cross_entropy", tokens[-1]), found
    return found


def qlora(under, storage=torch.uint8, dtype=FP32, checkpointed=False):
    """FSDP shards the packed weights only if they are stored as floats."""
    folder = saved_on_each_rank(small(), "four_bit")

    def build(compute=dtype):
        options = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": compute, "quant_storage": storage}
        config = BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{name}": x for name, x in options.items()})
        placing = {"device_map": {"": DEVICE}, "dtype": compute, "attn_implementation": "eager"}
        model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **placing)
        return with_lora(peft.prepare_model_for_kbit_training(model) if checkpointed else model)

    found = compare(under, build, kernels=["four_bit_dequantise"], exact=partial(build, FP32))
    assert found["lora"].modules == 7, found


def hybrid(under, kind="text", lora=False):
    def build():
        model = test_hybrids.tiny(kind, linear_num_key_heads=1, linear_num_value_heads=2)
        return with_lora(model, target_modules=".*layers.*proj(_qkv|_z|_b|_a)?") if lora else model

    found = compare(under, build, kernels=["delta_gradients", "causal_conv_spread", "attention_dkv"])
    assert found["delta_rule"].implementation == "triton" and (not lora or not found["lora"].notes), found


def experts(under, lora=False, family="qwen3_moe"):
    """With the balancing loss. The second batch leaves an expert without a token, on that rank alone."""
    one_layer = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if family == "gpt_oss" else {})
    build = partial(test_experts.adapted if lora else test_experts.tiny, family, **one_layer)
    batches = [(padded((14, 9, 11)), 34), (padded((2,), length=2), 2)]
    batches[1][0]["input_ids"].fill_(9)
    assert [has_idle_experts(build(), inputs) for inputs, _ in batches] == [False, True]
    found = compare(under, build, batches, ["experts_route_backward", "experts_outer"])
    assert found["experts"].implementation == "triton" and (not lora or not found["lora"].notes), found


def has_idle_experts(model, inputs):
    logits = model(**inputs).router_logits[0][inputs["attention_mask"].flatten().bool()]
    return len(logits.topk(model.config.num_experts_per_tok).indices.unique()) < logits.shape[1]


def lent_keys(under):
    compare(under, lambda: with_lora(test_families.tiny("gemma4_text"), target_modules=["q_proj", "k_proj"]))


def shared_prefix_on_one_rank(under):
    tree = test_shared_prefix.rows(), test_shared_prefix.DISTINCT
    found = compare(under, small, [tree, uneven()[0]], ["gather_rows"])
    assert any(x.part == "shared_prefix" and x.modules for x in found.entries) == (dist.get_rank() == 1), found


def no_labels_on_one_rank(under, build=small, counted=True):
    """As after truncation. `Trainer` counts the labels of all ranks; without that, the loss there is NaN."""
    (first, many), (second, few) = uneven()
    second["labels"] = torch.full_like(second["labels"], -100)
    count = {"num_items_in_batch": 15} if counted else {}
    compare(under, build, [(first | count, many), (second | count, few)])


def only_padding_on_one_rank(under):
    """A rank that skipped its layers would leave the other waiting for it."""
    inputs = in_turn(*(padded(lengths) | {"num_items_in_batch": 15} for lengths in [(11, 6), (0, 0)]))
    stock, model = under(small(), inputs, RATE), patch(small())
    with watch() as seen:
        assert_same_run(under(model, inputs, RATE), stock)
    assert len(seen.layers) == 2 and 17 in seen.layers, seen


def slower_path_on_one_rank(under):
    """The ranks must still meet in the same collectives, with gradients for the same parameters."""
    (first, many), (second, _) = uneven()
    inputs = in_turn(first, second | {"output_attentions": True})
    stock, model = under(small(), inputs, RATE), patch(small())
    with watch() as seen:
        assert_same_run(under(model, inputs, RATE), stock)
    assert seen.layers == [many], seen


def images(under, family="qwen3_vl", trained=False, both=False, **settings):
    """One rank has two images, and the other none, or with `both` one."""

    def build():
        one_layer = {"num_hidden_layers": 1} | ({"layer_types": ["sliding_attention"]} if family == "gemma3" else {})
        model = test_vision_language.tiny(family, "sdpa", **one_layer)
        return model if trained else with_lora(model, target_modules=".*language_model.*_proj")

    pictured = partial(test_vision_language.pictured, build())
    (first, many), (second, few) = uneven()
    batches = [(pictured(first), many), ((pictured if both else test_vision_language.text)(second), few)]
    compare(under, build, batches, ["layer_norm_backward" if trained else "layer_norm_forward"], **settings)


def activation_memory(under, setting):
    def build():
        model = with_lora(small(num_hidden_layers=2))
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return model

    found = compare(under, build, options={"activation_memory": setting})
    assert found["activation_memory"].op == {"auto": "keep", "offload": "offload"}[setting], found


def fp8_is_the_same_when_sharded():
    """Stock has no FP8. Under DDP the frozen weights have a lasting copy, and under FSDP they are cast each time."""
    models = [patch(with_lora(small()), fp8=True) for _ in range(2)]
    inputs = in_turn(*(inputs for inputs, _ in uneven()))
    assert_same_run(under_fsdp(models[0], inputs, RATE), under_ddp(models[1], inputs, RATE))
    assert [report(model)["fp8"].modules for model in models] == [7, 7]


WAYS = {
    "ddp": under_ddp,
    "fsdp": under_fsdp,
    "fsdp in bf16, checkpointed": partial(under_fsdp, half=True, activation_checkpointing=True),
    # Any such policy makes FSDP rebuild a layer's arguments, and fp32 keeps the comparison sharp.
    "fsdp with a policy, checkpointed": partial(
        under_fsdp, mixed_precision_policy=MixedPrecisionPolicy(FP32), activation_checkpointing=True
    ),
}


def under_each(cases, ways=("ddp", "fsdp")):
    return {f"{way}, {name}": partial(case, WAYS[way]) for way in ways for name, case in cases.items()}


BLOCKS = {
    "hybrid": hybrid,
    "experts": experts,
    "experts, lora": partial(experts, lora=True),
    "a shared prefix": shared_prefix_on_one_rank,
}
CASES = {
    **under_each(
        {
            **BLOCKS,
            "qlora": partial(qlora, storage=FP32),
            "no labels": no_labels_on_one_rank,
            "qlora, stored as bytes": qlora,
            "qlora, checkpointed": partial(qlora, storage=FP32, checkpointed=True),
            "hybrid, lora": partial(hybrid, lora=True),
            "hybrid with experts, lora": partial(hybrid, kind="experts", lora=True),
            "experts with biases, lora": partial(experts, lora=True, family="gpt_oss"),
            "lent keys": lent_keys,
            "no labels, not counted": partial(no_labels_on_one_rank, counted=False),
            "no labels, experts": partial(
                no_labels_on_one_rank, build=partial(test_experts.adapted, num_hidden_layers=1)
            ),
            "only padding": only_padding_on_one_rank,
            "a slower path": slower_path_on_one_rank,
            "images": partial(images, trained=True, both=True),
            "images, two-way": partial(images, family="gemma3", trained=True, both=True),
            "kept activations": partial(activation_memory, setting="auto"),
            "offloaded activations": partial(activation_memory, setting="offload"),
        }
    ),
    **under_each(BLOCKS | {"qlora": partial(qlora, storage=BF16, dtype=BF16)}, ["fsdp in bf16, checkpointed"]),
    **under_each({"lent keys": lent_keys}, ["fsdp with a policy, checkpointed"]),
    "ddp, images on one rank": partial(images, under_ddp),
    "ddp, images on one rank, trained": partial(images, under_ddp, trained=True, find_unused_parameters=True),
    # A sharded tower would wait for the rank that has no image, in stock too.
    "fsdp, images on one rank": partial(images, under_fsdp, transformer_cls_names_to_wrap=["Qwen3VLTextDecoderLayer"]),
    "fp8": fp8_is_the_same_when_sharded,
}
QUICK = [
    "ddp, experts",
    "ddp, no labels",
    "fsdp, hybrid",
    "fsdp, experts, lora",
    "fsdp, a shared prefix",
    "fsdp, qlora",
]
