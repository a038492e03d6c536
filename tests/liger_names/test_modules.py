"""The modules of `liger_patch.transformers`, against transformers' and torch's own."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from transformers import LlamaConfig
from transformers.models.gemma.modeling_gemma import GemmaMLP, GemmaRMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from liger_patch import reference
from liger_patch import transformers as liger
from liger_patch.testing.accuracy import assert_matches
from tests.ops.test_loss_extras import torchs, weights_for
from tests.ops.test_losses import each_reduction, labels_for
from tests.support import BF16, DEVICE, FP32, randn, tensor


def config(**changes):
    return LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=2, **changes)


GELU = config(hidden_act="gelu_pytorch_tanh")
TWINS = {
    "LigerRMSNorm": (32, LlamaRMSNorm),
    "LigerRMSNormForOlmo2": (32, Olmo2RMSNorm),
    "LigerRMSNormForGemma4": (32, Gemma4RMSNorm),
    **{f"LigerRMSNormFor{name}": (32, GemmaRMSNorm) for name in ("Gemma", "Gemma2", "Gemma3", "Qwen3Next")},
    "LigerLayerNorm": (32, partial(nn.LayerNorm, eps=1e-6)),
    "LigerSwiGLUMLP": (config(), LlamaMLP),
    "LigerQwen3MoeSwiGLUMLP": (config(), LlamaMLP),
    "LigerPhi3SwiGLUMLP": (config(), Phi3MLP),
    "LigerGEGLUMLP": (GELU, GemmaMLP),
}


def assert_modules_match(ours, twin, dtype=BF16, shape=(2, 5, 32), names=None):
    """With the same random weights. `names` maps the twin's to ours where they differ."""
    state = {name: randn(*value.shape, dtype=dtype, scale=0.3) for name, value in twin.state_dict().items()}
    assert_matches(
        lambda x, *weights: functional_call(ours, dict(zip(names or state, weights, strict=True)), x, strict=True),
        lambda x, *weights: functional_call(twin, dict(zip(state, weights, strict=True)), x),
        randn(*shape, dtype=dtype),
        *state.values(),
    )


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", TWINS)
def test_a_module_starts_and_computes_as_its_twin(name, dtype, launched):
    argument, stock = TWINS[name]
    ours, twin = ((torch.manual_seed(0), cls(argument))[1] for cls in (getattr(liger, name), stock))
    torch.testing.assert_close(ours.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_modules_match(copy.deepcopy(ours), twin, dtype)
    assert any("backward" in kernel for kernel in launched) and name in repr(ours)


def test_a_norm_without_a_weight():
    assert_modules_match(liger.LigerRMSNormForGemma4(32, with_scale=False), Gemma4RMSNorm(32, with_scale=False))
    assert_modules_match(liger.LigerRMSNorm(32, elementwise_affine=False), Gemma4RMSNorm(32, with_scale=False))


def test_mixtrals_expert_and_a_single_vector():
    names = ["w1.weight", "w3.weight", "w2.weight"]
    assert_modules_match(liger.LigerBlockSparseTop2MLP(config()), LlamaMLP(config()), names=names)
    assert_modules_match(liger.LigerPhi3SwiGLUMLP(config()), Phi3MLP(config()), shape=(32,))


def test_softmax_and_sparsemax(launched):
    assert_matches(liger.LigerSoftmax(), partial(F.softmax, dim=-1), randn(3, 5, 7))
    assert_matches(liger.LigerSparsemax(1), partial(reference.sparsemax, dim=1), randn(3, 5, 7))
    assert len(set(launched)) == 4


def test_results_keep_the_inputs_dtype_beside_fp32_weights_and_under_autocast():
    x, modules = randn(3, 32, dtype=BF16), [liger.LigerRMSNorm(32), liger.LigerLayerNorm(32), liger.LigerSoftmax()]
    with torch.autocast(DEVICE, BF16):
        assert [module.to(DEVICE)(x).dtype for module in modules] == [BF16] * 3
    q, angles = randn(1, 2, 3, 8, dtype=BF16), randn(1, 3, 8, grad=False)
    assert [each.dtype for each in liger.liger_rotary_pos_emb(q, q, angles, angles)] == [BF16] * 2


@pytest.mark.parametrize("shape", [(5, 16), (1, 5, 16), (1, 1, 5, 16)])
def test_the_rotary_function(shape, launched):
    angles = randn(1, 5, 8, grad=False).repeat(1, 1, 2)
    assert_matches(
        lambda q, k: liger.liger_rotary_pos_emb(q, k, angles.cos().view(shape), angles.sin().view(shape)),
        lambda q, k: apply_rotary_pos_emb(q, k, angles.cos(), angles.sin()),
        *(randn(2, 4, 5, 16), randn(2, 2, 5, 16)),
    )
    assert launched


def test_rotary_dim_takes_angles_that_are_not_repeated():
    cos, sin = randn(2, 5, 8, grad=False), randn(2, 5, 8, grad=False)
    assert_matches(
        lambda q, k: liger.liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=16),
        lambda q, k: modeling_gpt_oss.apply_rotary_pos_emb(q, k, cos, sin),
        *(randn(2, 4, 5, 16), randn(2, 2, 5, 16)),
    )


def loss_and_z_loss(output):
    return output.loss, output.z_loss


@each_reduction
def test_both_losses_with_every_setting(reduction, launched):
    labels, weights = labels_for(9, classes=50, ignore_index=3), weights_for(50)
    settings = weights, 3, 0.01, 0.1, reduction, 5.0, True
    plain = partial(torchs, labels=labels, class_weight=weights, ignore_index=3, z_loss=0.01, reduction=reduction)
    plain = partial(plain, label_smoothing=0.1, softcap=5.0)
    unfused, fused = liger.LigerCrossEntropyLoss(*settings), liger.LigerFusedLinearCrossEntropyLoss(*settings)
    assert_matches(lambda x: loss_and_z_loss(unfused(x, labels)), plain, randn(9, 50))
    assert_matches(
        lambda w, x, b: loss_and_z_loss(fused(w, x, labels, b)),
        lambda w, x, b: plain(F.linear(x, w, b)),
        *(randn(50, 16, scale=0.3), randn(9, 16), randn(50)),
    )
    assert launched.count("cross_entropy_forward") >= 2 and not unfused.state_dict() and not fused.state_dict()


def test_what_the_losses_return():
    logits, labels = tensor([[0.0, 1.0], [1.0, 0.0], [0.0, 1.0]]).to(BF16), tensor([1, 1, -100])
    head = torch.eye(2, dtype=BF16, device=DEVICE)
    assert liger.LigerCrossEntropyLoss()(logits, labels).dtype == BF16
    assert liger.LigerCrossEntropyLoss(loss_dtype=FP32)(logits, labels).dtype == FP32
    assert liger.LigerFusedLinearCrossEntropyLoss(accum_dtype=FP32)(head, logits, labels).dtype == FP32
    output = liger.LigerCrossEntropyLoss(return_token_accuracy=True)(logits, labels)
    assert (output.z_loss, output.token_accuracy, output.predicted_tokens) == (None, 0.5, None)
    output = liger.LigerFusedLinearCrossEntropyLoss(return_predicted_tokens=True)(head, logits, labels)
    assert (output.z_loss, output.token_accuracy, output.predicted_tokens.tolist()) == (None, None, [1, 0, -1])


def test_a_batch_with_no_label_has_loss_0_and_no_gradient():
    x, head, labels = randn(3, 8), randn(5, 8), tensor([-100] * 3)
    loss = liger.LigerCrossEntropyLoss()(x, labels) + liger.LigerFusedLinearCrossEntropyLoss()(head, x, labels)
    loss.backward()
    assert loss == 0 and not x.grad.any() and not head.grad.any()


@each_reduction
def test_token_scaling(reduction):
    labels = labels_for(9, classes=50)

    def plain(w, x):
        logits = F.linear(x, w)
        chance = logits.detach().softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
        losses = F.cross_entropy(logits, labels, reduction="none") * chance
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (labels != -100).sum()}[reduction]

    ours = liger.LigerFusedLinearCrossEntropyLoss(reduction=reduction, use_token_scaling=True)
    assert_matches(lambda w, x: ours(w, x, labels), plain, randn(50, 16, scale=0.1), randn(9, 16))


def rotate(**options):
    q, angles = randn(1, 2, 3, 8), randn(1, 3, 8, grad=False)
    return liger.liger_rotary_pos_emb(q, q, angles, angles, **options)


REFUSED = {
    "casting_mode is 'none'": lambda: liger.LigerRMSNorm(8, casting_mode="none"),
    "init_fn is 'normal'": lambda: liger.LigerLayerNorm(8, init_fn="normal"),
    "LigerRMSNormForGemma: row_mode is True": lambda: liger.LigerRMSNormForGemma(8, row_mode=True),
    "impl is 'cutile'": lambda: liger.LigerLayerNorm(8, impl="cutile"),
    "config.hidden_act is 'gelu_pytorch_tanh'": lambda: liger.LigerSwiGLUMLP(GELU),
    "config.mlp_bias is set": lambda: liger.LigerSwiGLUMLP(config(mlp_bias=True)),
    "position_ids is not read": lambda: rotate(position_ids=tensor([[0, 1, 2]])),
    "unsqueeze_dim is 2": lambda: rotate(unsqueeze_dim=2),
    "rotary_dim is 10; expected an even number from 2 to 8": lambda: rotate(rotary_dim=10),
    "reduction is 'avg'": lambda: liger.LigerCrossEntropyLoss(reduction="avg"),
    "loss_dtype is torch.bfloat16": lambda: liger.LigerCrossEntropyLoss(loss_dtype=BF16),
    "accum_dtype is torch.float64": lambda: liger.LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float64),
    "use_token_scaling does not go with": lambda: liger.LigerFusedLinearCrossEntropyLoss(
        label_smoothing=0.1, use_token_scaling=True
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_argument_that_cannot_be_honoured_raises(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
