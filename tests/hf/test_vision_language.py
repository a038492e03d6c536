"""The language side of models that take images: dropped padding, packing, shared prefixes, graphs and `generate()`."""

import copy
import pickle

import pytest
import torch
from torch.overrides import TorchFunctionMode

from convergence import models
from liger_patch import patch, report
from liger_patch.hf.families import decoder_of
from liger_patch.hf.install import verification
from liger_patch.hf.modules import two_way
from liger_patch.hf.plan import padding
from tests.hf.models import assert_as_stock, assert_same, batch, padded, results, with_lora
from tests.hf.test_families import SIZES, tolerance_for, with_images
from tests.hf.test_families import tiny as tiny_of
from tests.support import DEVICE, ON_GPU, exhaustive, tensor

each_family = pytest.mark.parametrize(
    "family",
    [
        *("qwen3_vl", "qwen2_5_vl", "qwen3_5", "gemma3", "gemma4"),
        *exhaustive("qwen2_vl", "qwen3_vl_moe", "mistral3", "gemma4_unified"),
    ],
)
# Its pooling turns 16 patches into the four tokens of an image.
GEMMA4_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4_TOWER |= {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
GEMMA4_TOWER |= {"position_embedding_size": 4}
# It has no layers, and makes a token of each of four patches.
UNIFIED_TOWER = {"patch_size": 2, "pooling_kernel_size": 2, "mm_posemb_size": 4}
UNIFIED_TOWER |= {"mm_embed_dim": 16, "output_proj_dims": 16}
GEMMA4_TOWERS = {"gemma4": (GEMMA4_TOWER, 4), "gemma4_unified": (UNIFIED_TOWER, 2)}  # with the patches of a side


@pytest.fixture
def wiring(backend, monkeypatch):
    """The interpreter is slow, so torch stands in for it, and drops the padding even where that does not pay."""
    if not ON_GPU:
        backend("torch")
        monkeypatch.setattr(padding, "of_gain", lambda *_: None)


def tiny(family, attention="eager", **changes):
    """Gemma's window is shorter than an image, so that it cuts into the image's block."""
    changes |= {"sliding_window": 3} if "gemma" in family else {}
    if family not in GEMMA4_TOWERS:
        return tiny_of(family, attention, **changes)
    text = models.config_for(family, SIZES, use_bidirectional_attention="vision", **changes)
    tower, _ = GEMMA4_TOWERS[family]
    config = type(text)(text_config=text.text_config, vision_config=tower, image_token_id=models.IMAGE_TOKEN)
    torch.manual_seed(0)
    return models.build(config, attention).to(DEVICE).eval()


def pictured(model, inputs):
    inputs = with_images(model, inputs)
    if (family := model.config.model_type) in GEMMA4_TOWERS:
        rows, side = len(inputs["input_ids"]), torch.arange(GEMMA4_TOWERS[family][1], device=DEVICE)
        inputs["pixel_values"] = inputs["pixel_values"].view(rows, len(side) ** 2, -1)
        inputs["image_position_ids"] = torch.cartesian_prod(side, side).expand(rows, -1, -1)
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == models.IMAGE_TOKEN).int()
    return inputs


def text(inputs):
    return inputs | {"input_ids": inputs["input_ids"].masked_fill(inputs["input_ids"] == models.IMAGE_TOKEN, 4)}


def compare(family, stock, inputs, model):
    """Returns the number of tokens that the patched model computed."""
    assert_as_stock(stock, inputs, model, tolerance=tolerance_for(family))
    return report(model).computed_tokens


@each_family
@pytest.mark.parametrize("side", ["right", "left"])
def test_images_without_padding(family, side, wiring, caplog):
    stock, model = tiny(family), patch(tiny(family, "sdpa"), strict=True)
    assert compare(family, stock, pictured(stock, padded((14, 6, 9), side)), model) == 29
    assert "liger_patch:" not in caplog.text and report(model)["attention"].modules
    assert any(each.grad.any() for name, each in model.named_parameters() if "vis" in name and each.grad is not None)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_lora_checkpointing_and_graphs_on_the_kernels(family, replays):
    stock = with_lora(tiny(family)).train()
    stock.gradient_checkpointing_enable()
    model = patch(copy.deepcopy(stock), strict=True)
    model(**pictured(stock, padded((9, 7))))
    compare(family, stock, pictured(stock, padded((6, 9), "left")), model)
    assert replays == ["forward", "backward"] and report(model).real_tokens == 15


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("layout", ["holed", "dense", "masked image"])
def test_other_masks(family, layout, wiring):
    stock = tiny(family, "sdpa")
    inputs = pictured(stock, batch())
    if layout == "holed":
        inputs |= {"attention_mask": tensor([[1] * 14, [1] * 6 + [0, 0, 1, 1, 0, 1, 0, 0]])}
    if layout == "masked image":  # some of its tokens are dropped, and their features with them
        inputs |= {"attention_mask": tensor([[1] * 14, [0] * 3 + [1] * 11])}
        inputs |= {"position_ids": torch.arange(14, device=DEVICE).expand(2, -1)}
    for options in ({}, {"padding_free": False}):
        compare(family, stock, inputs, patch(copy.deepcopy(stock), **options))


@each_family
def test_packed_documents_equal_each_alone(family, wiring, caplog):
    stock, model = tiny(family), patch(tiny(family, "sdpa"))
    rows = pictured(stock, batch())
    del rows["labels"]
    for name in {"input_ids", "token_type_ids", "mm_token_type_ids"} & rows.keys():
        rows[name][1] = rows[name][1].roll(5)  # so that the two images are at different positions
    per_token = {name: x.reshape(1, -1) for name, x in rows.items() if name.endswith(("input_ids", "type_ids"))}
    positions = torch.arange(28, device=DEVICE)[None] % 14
    if "qwen" in family:
        axes, _ = stock.model.get_rope_index(**rows)
        positions = torch.cat([positions[None], axes.reshape(3, 1, -1)])

    def loss_of(output):
        return output.logits.sin().mean()

    ours = results(model, rows | per_token | {"position_ids": positions}, loss_of)
    assert_same(ours | {"logits": ours["logits"].view(2, 14, -1)}, results(stock, rows, loss_of), 5e-4)
    assert "liger_patch:" not in caplog.text


def test_packing_by_an_images_axes_alone_is_said_to_leak(wiring, caplog):
    positions = (torch.arange(14, device=DEVICE) % 7).expand(3, 2, -1)
    assert_as_stock(tiny("qwen3_vl"), text(batch()) | {"position_ids": positions})
    assert "the documents will see each other" in caplog.text


def test_the_warning_about_packed_text_names_a_remedy_that_works(wiring, caplog):
    model, tokens = patch(tiny("qwen2_5_vl", "sdpa")), text(batch())["input_ids"][:1]
    positions = torch.arange(14, device=DEVICE)[None] % 7
    model(tokens, position_ids=positions, use_cache=False)
    assert "give position_ids four rows" in caplog.text
    packed = model(tokens, position_ids=positions.expand(4, 1, -1), use_cache=False).logits
    assert_same({"logits": packed[:, 7:]}, {"logits": model(tokens[:, 7:], use_cache=False).logits})


@each_family
def test_text_shares_a_prefix_and_images_never_do(family, wiring):
    stock, model, inputs = tiny(family), patch(tiny(family, "sdpa")), text(padded((14, 11)))
    inputs["input_ids"][1, :8] = inputs["input_ids"][0, :8]
    assert compare(family, stock, inputs, model) == (25 if family == "qwen3_5" else 17)
    assert compare(family, stock, pictured(stock, inputs), model) == 25
    if family == "gemma3":  # the marks alone let a token see past the prefix
        marks = torch.zeros_like(inputs["input_ids"])
        assert compare(family, stock, inputs | {"token_type_ids": marks}, model) == 17
        assert compare(family, stock, inputs | {"token_type_ids": marks.index_fill(1, tensor([7, 8]), 1)}, model) == 25


def test_gemma4s_text_model_drops_its_padding(wiring):
    stock, model = tiny_of("gemma4_text"), patch(tiny_of("gemma4_text", "sdpa"))
    assert compare("gemma4", stock, padded(), model) == 28
    inputs = padded()
    ids = inputs.pop("input_ids")
    with torch.no_grad():
        inputs["inputs_embeds"] = stock.model.embed_tokens(ids)
        inputs["per_layer_inputs"] = stock.model.get_per_layer_inputs(ids, None)
    assert compare("gemma4", stock, inputs, model) == 28


def test_nothing_after_the_tower_reads_a_value_from_the_device(wiring):
    """The copies on the host are other tensors than the call's own, so the reads can be told apart without a GPU."""

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            given = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if id(x) in on_device]
            by_mask = function.__name__ == "__getitem__" and any(x.dtype == torch.bool for x in given)
            if given and (by_mask or function.__name__ in ("item", "tolist", "__bool__", "__format__", "numpy")):
                reads.append(function.__name__)
            result = function(*args, **kwargs or {})
            if given and "cpu" not in args:
                on_device.update({id(x): x for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)})
            return result

    counts = []
    for model in (tiny("qwen3_vl", "sdpa"), patch(tiny("qwen3_vl", "sdpa"))):
        inputs, reads = pictured(model, padded((14, 9))), []
        on_device = {id(x): x for x in inputs.values() if torch.is_tensor(x)}
        model.model.visual.register_forward_hook(lambda *_, reads=reads: reads.clear())
        model.lm_head.register_forward_hook(lambda *_, reads=reads: counts.append(len(reads)))
        with Reads():
            model(**inputs)
    assert counts[0] > 10 and counts[1] == 0


def test_an_image_and_a_video_in_one_batch(wiring):
    stock, model = tiny("qwen3_vl"), patch(tiny("qwen3_vl"))
    inputs = pictured(stock, padded((9, 14)))
    for each in (stock, model):
        each.config.video_token_id = 1
    inputs["input_ids"][0, 1:5], inputs["mm_token_type_ids"][0, 1:5] = 1, 2
    inputs["pixel_values_videos"], inputs["pixel_values"] = inputs["pixel_values"].chunk(2)
    inputs["video_grid_thw"], inputs["image_grid_thw"] = inputs["image_grid_thw"].chunk(2)
    assert compare("qwen3_vl", stock, inputs, model) == 23


def test_a_later_call_on_the_cache_continues_after_the_image(wiring):
    def continued(model):
        cache = model(**pictured(model, {"input_ids": batch()["input_ids"]}), use_cache=True)[1]
        return {0: model(tensor([[5], [6]]), None, None, cache).logits}

    with torch.no_grad():
        assert_same(continued(pickle.loads(pickle.dumps(patch(tiny("qwen3_vl"))))), continued(tiny("qwen3_vl")))


def test_a_deepstack_of_ones_own_keeps_the_padding(replays, caplog):
    stock, model = tiny("qwen3_vl").train(), patch(tiny("qwen3_vl")).train()
    for each in (stock, model):
        decoder_of(each)._deepstack_process = lambda x, mask, features: x * (1 + mask[..., None]) + features.sum()
    inputs = pictured(stock, padded((8, 6), length=8))
    model(**inputs)
    assert compare("qwen3_vl", stock, inputs, model) >= 16
    assert replays == ["forward", "backward"] and not report(model)["padding_free"].modules


def test_the_check_at_patching_sees_wrong_image_masks(wiring, monkeypatch, caplog):
    monkeypatch.setattr(verification, "_verdicts", {})
    monkeypatch.setattr(two_way.Deferred, "on", lambda self, batch: batch)
    stock = tiny("gemma3")
    compare("gemma3", stock, pictured(stock, padded((14, 9))), patch(tiny("gemma3")))
    assert "attention is left alone: on a tiny model it differs" in caplog.text


def assert_generates_as_stock(stock, model, inputs):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    ours, theirs = (each.generate(**inputs, **options) for each in (model, stock))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same(*(dict(enumerate(output.logits)) for output in (ours, theirs)), 2e-4)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", *exhaustive("qwen2_vl", "qwen2_5_vl", "qwen3_5", "mistral3")])
@pytest.mark.parametrize("images", [True, False])
def test_generation_on_our_loop(family, images, replays):
    stock, model = tiny(family), patch(tiny(family, "sdpa"))
    inputs = text({name: x for name, x in padded((8, 7), "left", 8).items() if name[0] in "ia"})
    assert_generates_as_stock(stock, model, pictured(stock, inputs) if images else inputs)
    assert replays == ["step"] * 2


def test_equal_prompts_with_other_images_are_not_prefilled_as_one(replays):
    stock = tiny("gemma3")
    inputs = pictured(stock, {"input_ids": batch()["input_ids"][:1, :6].repeat(2, 1)})
    assert_generates_as_stock(stock, patch(tiny("gemma3")), inputs)
    assert replays == ["step"] * 2


def test_a_prompt_that_ends_within_an_image_takes_the_stock_loop(replays, caplog):
    stock = tiny("qwen3_vl")
    inputs = pictured(stock, {"input_ids": batch()["input_ids"][:1, :5]})
    assert_generates_as_stock(stock, patch(tiny("qwen3_vl")), inputs)
    assert not replays and "a prompt ends within an image" in caplog.text
