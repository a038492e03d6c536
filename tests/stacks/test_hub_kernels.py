"""transformers' hub kernels, with local stand-ins for the hub's."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.llama.modeling_llama import rotate_half

from liger_patch import AutoLigerModel, apply_liger_kernel_to_llama, patch, report, unpatch
from tests.hf.models import assert_same, batch, gradients
from tests.stacks.common import small, watch
from tests.support import DEVICE

kernels = pytest.importorskip("kernels", minversion="0.19")
ran = set()


class Norm(nn.Module):
    def forward(self, hidden_states):
        ran.add("norm")
        return nn.functional.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Silu(nn.Module):
    def forward(self, input):
        ran.add("silu")
        return nn.functional.silu(input)


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        ran.add("rotary")
        return tuple(x * cos[:, None] + rotate_half(x) * sin[:, None] for x in (q, k))


class Repository:
    def __init__(self, layer):
        self.layer_name, self.load = layer.__name__, lambda: layer


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    layers = {"RMSNorm": Norm, "SiLU": Silu, "rotary_pos_emb": Rotary}
    mapping = {name: {DEVICE: Repository(layer)} for name, layer in layers.items()}
    monkeypatch.setattr(hub_kernels, "get_kernel_mapping_transformers", lambda: mapping)
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield


@pytest.fixture
def load(tmp_path):
    small().save_pretrained(tmp_path)
    return lambda auto=AutoModelForCausalLM, **changes: auto.from_pretrained(
        tmp_path, **{"use_kernels": True, "device_map": DEVICE} | changes
    )


def step(model):
    ran.clear()
    model.zero_grad()
    loss = model(**batch()).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


@pytest.mark.parametrize("way", ["patch", "auto", "one-liner", "copy", "switched on later"])
def test_ours_stay_on_and_unpatch_gives_the_hubs_back(way, load, process_wide):
    expected = step(load())
    assert ran == {"norm", "silu", "rotary"}
    if way == "one-liner":
        apply_liger_kernel_to_llama(strict=True)
    model = {
        "patch": lambda: patch(load(), strict=True),
        "auto": lambda: load(AutoLigerModel, strict=True),
        "one-liner": load,
        "copy": lambda: copy.deepcopy(patch(load())),
        "switched on later": lambda: patch(load(use_kernels=False)),
    }[way]()
    model.use_kernels = True
    for mode in (model.eval, model.train):
        with watch() as seen:
            assert_same(step(mode()), expected)
        seen.assert_fused()
        assert not ran and report(model)["layer"].modules
    unpatch() if way == "one-liner" else unpatch(model)
    assert_same(step(model), expected)
    assert ran == {"norm", "silu", "rotary"}


def test_a_part_that_is_switched_off_keeps_the_hubs_kernel(load):
    expected, model = step(load()), patch(load(), rms_norm=False).train()
    with watch() as seen:
        assert_same(step(model), expected)
    assert ran == {"norm"} and {"rope_rotate", "glu_forward"} <= seen.kernels


@torch.no_grad()
def test_under_a_device_maps_hooks(load, tmp_path):
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), DEVICE)
    model = load(device_map=places | {"model.layers": "disk"}, offload_folder=tmp_path / "offloaded")
    expected = model(**batch()).loss
    patch(model).train()
    ran.clear()
    with watch() as seen:
        torch.testing.assert_close(model(**batch()).loss, expected)
    assert not ran and "rms_norm_forward" in seen.kernels
