"""A frozen tower's blocks on CUDA graphs. Without a GPU, a replay runs the captured function again."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch

from convergence.models import IMAGE_TOKEN
from liger_patch import patch, report
from liger_patch.engine import capture
from liger_patch.hf.plan import tower
from tests.hf.models import assert_as_stock, assert_same, gradients, with_lora
from tests.hf.test_families import tolerance_for
from tests.hf.test_graphs import held
from tests.hf.test_towers import tiny, tower_of
from tests.support import BF16, DEVICE, exhaustive, randn, tensor

REPLAYED, PLAIN = ["block", "block", "forward", "backward"], ["forward", "backward"]


def row(*sizes):
    """One row of 16 tokens, with an image of each size in patches."""
    ids = [token for down, across in sizes for token in [1, *[IMAGE_TOKEN] * (down * across // 4)]]
    ids = tensor([ids + [4 + place % 5 for place in range(16 - len(ids))]])
    torch.manual_seed(len(sizes))
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(ids == IMAGE_TOKEN, -100),
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        "pixel_values": randn(sum(down * across for down, across in sizes), 24, grad=False),
        "image_grid_thw": tensor([[1, *size] for size in sizes]),
    }


def warmed(family="qwen3_vl", **options):
    """Stock, and its patched copy whose decoder has a pool."""
    stock = with_lora(tiny(family), target_modules=["q_proj", "o_proj"]).train()
    stock.gradient_checkpointing_enable()
    model = patch(copy.deepcopy(stock), **options)
    for _ in range(2):
        model(**row((2, 2)))
    gc.collect()
    return stock, model


@pytest.mark.parametrize("family", ["qwen3_vl", *exhaustive("qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen3_vl_moe")])
def test_images_and_weights_change_between_replays(family, replays):
    stock, model = warmed(family)
    for inputs in (row((2, 4), (2, 2)), row((4, 6), (2, 6)), row((2, 2), (4, 2))):
        replays.clear()
        assert_as_stock(stock, inputs, model, tolerance=tolerance_for(family))
        assert replays == REPLAYED
        for each in (stock, model):
            for parameter in tower_of(each).parameters():
                parameter.data *= 0.9
    assert "the frozen blocks on CUDA graphs" in report(model)["tower_attn"].notes


def moved(block):
    block.attn.proj.weight.data = block.attn.proj.weight.data * 2


CHANGES = {
    "hook": (lambda block: block.mlp.register_forward_hook(lambda module, args, out: out * 2), PLAIN),
    "trained": (lambda block: block.mlp.requires_grad_(), PLAIN),
    "compiled": (lambda block: block.compile(backend="eager"), PLAIN),
    "scale": (lambda block: setattr(block.attn, "scaling", 2.0), REPLAYED),
    "moved weight": (moved, REPLAYED),
    "compiled attention": (lambda block: block.attn.compile(backend="eager"), PLAIN),
}


@pytest.mark.parametrize("change", [*list(CHANGES)[:3], *exhaustive(*list(CHANGES)[3:])])
def test_a_change_to_a_block_is_noticed(change, replays):
    stock, model = warmed()
    model(**row((2, 4))).loss.backward()
    for each in (stock, model):
        CHANGES[change][0](tower_of(each).blocks[1])
    replays.clear()
    assert_as_stock(stock, row((2, 4)), model)
    assert replays == CHANGES[change][1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("part", "expected"), [("patch_embed", PLAIN), ("merger", REPLAYED)])
def test_training_below_or_above_the_blocks(part, expected, replays):
    stock, model = warmed()
    for each in (stock, model):
        getattr(tower_of(each), part).requires_grad_()
    replays.clear()
    assert_as_stock(stock, row((2, 4)), model)
    assert replays == expected


@pytest.mark.parametrize("family", ["qwen3_vl", *exhaustive("qwen2_5_vl")])
def test_a_video_beside_an_image(family, replays):
    (stock, model), inputs = warmed(family), row((2, 4), (4, 6))
    for each in (stock, model):
        each.config.video_token_id = 2
    inputs["input_ids"][0, 1:3] = inputs["mm_token_type_ids"][0, 1:3] = 2
    inputs["pixel_values_videos"], inputs["pixel_values"] = inputs["pixel_values"].split([8, 24])
    inputs["video_grid_thw"], inputs["image_grid_thw"] = inputs["image_grid_thw"].chunk(2)
    replays.clear()
    assert_as_stock(stock, inputs, model)
    assert replays == ["block", "block", *REPLAYED]


def test_the_pool_is_not_borrowed_while_it_holds_activations(replays):
    stock, model = warmed()
    replays.clear()
    for each in (stock, model):
        (each(**row((2, 4))).loss + 2 * each(**row((4, 2), (2, 2))).loss).backward()
    assert_same(gradients(model), gradients(stock))
    assert replays.count("block") == 2


@pytest.mark.exhaustive
def test_under_autocast_a_replay_is_the_plain_call(replays, monkeypatch):
    (_, model), losses = warmed(), []
    for most in (0, 0, 0, tower.MOST_WORK):
        monkeypatch.setattr(tower, "MOST_WORK", most)
        with torch.autocast(DEVICE, BF16):
            losses.append(model(**row((2, 4), (2, 2))).loss.item())
    assert replays.count("block") == 2 and losses[3] == pytest.approx(losses[2], rel=1e-3)


@pytest.mark.exhaustive
def test_a_failed_capture_costs_only_speed(replays, monkeypatch, caplog):
    stock, model = warmed()
    monkeypatch.setattr(capture, "capture", mock.Mock(side_effect=torch.OutOfMemoryError))
    replays.clear()
    assert_as_stock(stock, row((2, 4)), model)
    assert replays == PLAIN and "tower runs without CUDA graphs, as their capture raised OutOfMemory" in caplog.text


@pytest.mark.exhaustive
def test_they_go_with_the_decoders_graphs(replays):
    assert not held(warmed(cuda_graphs=False)[1]) and not replays
    _, model = warmed()
    loss = model(**row((2, 4))).loss
    loss.backward()
    alive = weakref.ref(*held(model)[0].guests.values())
    model.eval()
    gc.collect()  # without a GPU, a replay refers to its buffers
    assert alive() is None
