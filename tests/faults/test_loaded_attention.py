"""What the attention that a model was loaded with would have done. flash-attn's two kernels are played by SDPA."""

import contextlib
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from transformers import masking_utils
from transformers import modeling_flash_attention_utils as flash_utils
from transformers.integrations import flash_attention, sdpa_attention

from liger_patch import patch
from tests.faults.twins import assert_differ
from tests.hf.models import assert_same, batch, padded, results, tiny
from tests.support import DEVICE, ON_GPU, exhaustive, tensor

PLACE = torch.arange(14, device=DEVICE)[None]


@pytest.fixture
def flash_calls(monkeypatch):
    calls, sdpa = [], F.scaled_dot_product_attention

    def whole(q, k, v, scale):
        calls.append(q.shape)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return sdpa(*heads_first, is_causal=True, scale=scale, enable_gqa=True).transpose(1, 2)

    def in_pieces(q, k, v, cu_seqlens_q, cu_seqlens_k, scale):
        pieces = itertools.starmap(slice, itertools.pairwise(cu_seqlens_q.tolist()))
        return torch.cat([whole(q[None, each], k[None, each], v[None, each], scale)[0] for each in pieces])

    def settings(softmax_scale, **_):
        return {"scale": softmax_scale}

    # Later releases have a second such function, for paged caches.
    paged = "k_cache" in inspect.signature(flash_utils._flash_attention_forward).parameters

    def load(*_, **__):
        functions = (whole, in_pieces, None, flash_utils._pad_input, flash_utils._unpad_input)
        return functions, (settings, None) if paged else settings

    monkeypatch.setattr(flash_utils, "lazy_import_flash_attention", load)
    monkeypatch.setattr(flash_utils, "fa_peft_integration_check", lambda q, k, v, *_: (q, k, v))
    return calls


def loaded_with(implementation):
    model = tiny().train()
    model.config._attn_implementation = implementation
    return model


def lengths(*ends, whole=True):
    found = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), tensor([0, *ends], torch.int32))
    return found | dict.fromkeys(("max_length_q", "max_length_k") if whole else (), 14)


# The rows, the positions, further arguments, and whether the call stays on our kernels.
PACKINGS = {
    "nothing packed": (2, PLACE + 3, {}, True),
    "restarts": (1, PLACE % 7, {}, True),
    "restarts with their lengths": (1, PLACE % 7, lengths(7, 14), True),
    "restarts with their lengths, in two rows": (2, PLACE % 7, lengths(7, 14, 21, 28), True),
    "restarts with lengths that TRL has filled up": (1, PLACE % 7, lengths(7, 14, 14, 14), True),
    "restarts and zeros as filling": (1, PLACE % 5 * (PLACE < 10), {}, True),
    "restarts in two rows": (2, PLACE % 7, {}, False),
    "restarts in two rows, with lengths that it ignores": (2, PLACE % 7, lengths(7, 14, 21, 28, whole=False), False),
    "a skip": (1, PLACE + 50 * (PLACE > 6), {}, False),
    "a skip in two rows": (2, PLACE + 50 * (PLACE > 6), {}, False),
    "repeats": (1, PLACE // 2, {}, False),
    "lengths that the positions do not show": (1, PLACE, lengths(7, 14), False),
    "lengths at other places": (1, PLACE % 7, lengths(4, 14), False),
    "lengths alone": (1, None, lengths(7, 14), False),
}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("extra", ["", "mask", "cache"])
def test_the_documents_are_those_that_flash_attention_finds(packing, extra, flash_calls):
    rows, positions, more, on_ours = PACKINGS[packing]
    tokens = batch()["input_ids"][:rows]
    inputs = {"input_ids": tokens, "labels": tokens, "position_ids": positions, "use_cache": extra == "cache"} | more
    inputs |= {"attention_mask": torch.ones_like(tokens)} if extra == "mask" else {}
    ours = results(patch(loaded_with("flash_attention_2")), inputs)
    assert (not flash_calls) == on_ours
    assert_same(ours, results(loaded_with("flash_attention_2"), inputs))


@pytest.mark.parametrize(
    ("packing", "use_cache", "fits"),
    [("restarts with their lengths", False, True), ("a skip", False, False),
     *exhaustive(("restarts", False, True), ("nothing packed", True, True), ("restarts", True, False),
                 ("lengths at other places", False, False))],
)  # fmt: skip
def test_compiled_it_finds_the_same_documents_or_says_so(packing, use_cache, fits, flash_calls):
    if ON_GPU and not fits:
        pytest.skip("an assertion on the device would end the CUDA context")
    rows, positions, more, _ = PACKINGS[packing]
    inputs = {"input_ids": batch()["input_ids"][:rows], "position_ids": positions, "use_cache": use_cache} | more
    torch.compiler.reset()
    model = torch.compile(patch(loaded_with("flash_attention_2")), fullgraph=True, backend="eager")
    with contextlib.nullcontext() if fits else pytest.raises(RuntimeError, match="would not keep apart"):
        assert_same(*({0: each(**inputs).logits} for each in (model, loaded_with("flash_attention_2"))))


def open_to_the_first_four(_):
    return lambda batch, head, query, key: (key <= query) | (key < 4)


def smoothed(function):
    return lambda *args, **kwargs: function(*args, **kwargs, label_smoothing=0.3)


def halved(function):
    return lambda *args, **kwargs: 0.5 * function(*args, **kwargs)


def by_fours(_):
    """As packing by a numbered mask does, this cuts rows into shorter documents."""

    def unpad(mask):
        kept = mask.flatten().nonzero().flatten()
        return kept, tensor([*range(0, len(kept), 4), len(kept)], torch.int32), 4

    return unpad


@pytest.mark.parametrize(
    ("implementation", "owner", "name", "change"),
    [
        ("sdpa", F, "scaled_dot_product_attention", halved),
        ("flash_attention_2", flash_attention, "_flash_attention_forward", halved),
        ("flash_attention_2", flash_utils, "_get_unpad_data", by_fours),
        ("sdpa", masking_utils, "causal_mask_function", open_to_the_first_four),
        ("sdpa", masking_utils, "and_masks", lambda _: lambda *__: open_to_the_first_four(None)),
        ("sdpa", masking_utils, "prepare_padding_mask", lambda _: lambda mask, *__: mask & (PLACE != 2)),
        ("sdpa", sdpa_attention, "repeat_kv", lambda repeat: lambda *args: repeat(*args) / 2),
        ("sdpa", F, "cross_entropy", smoothed),
    ],
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_replaced_helper_is_called(implementation, owner, name, change, when, flash_calls, monkeypatch):
    stock, model = loaded_with(implementation), loaded_with(implementation)
    untouched = results(stock, padded())
    model = patch(model) if when == "after" else model
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    model = patch(model) if when == "before" else model
    assert_differ(expected := results(stock, padded()), untouched)
    assert_same(results(model, padded()), expected)


def test_a_mask_function_that_is_registered_for_it_is_called(monkeypatch):
    def prefixed(**call):
        return masking_utils.sdpa_mask(**call | {"mask_function": open_to_the_first_four(None)})

    stock, model = loaded_with("sdpa"), patch(loaded_with("sdpa"))
    untouched = results(stock, padded())
    monkeypatch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "sdpa", prefixed)
    assert_differ(expected := results(stock, padded()), untouched)
    assert_same(results(model, padded()), expected)
