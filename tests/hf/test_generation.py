"""`generate()` against stock's, token for token. Without a GPU, a replay runs the captured function again."""

import concurrent.futures
import copy
import gc
import threading
import weakref
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from liger_patch import AutoLigerModel, patch, report, unpatch
from liger_patch.engine import capture
from liger_patch.hf.generate import decode_runner
from liger_patch.hf.plan.state import state_of
from liger_patch.testing.accuracy import assert_accurate
from tests.hf.models import assert_same, batch, each_family, padded, tiny, with_lora
from tests.support import BF16, DEVICE, FP16, ON_GPU

DETAILED = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


def prompts(lengths=(8, 3), length=8):
    return {name: padded(lengths, "left", length)[name] for name in ("input_ids", "attention_mask")}


def generate(model, inputs=None, **options):
    torch.manual_seed(5)
    return model.generate(**inputs or prompts(), **{"max_new_tokens": 4} | options)


def assert_generates_as_stock(stock, patched=None, inputs=None, **options):
    ours, theirs = (
        generate(model, inputs, **DETAILED | options) for model in (patched or patch(copy.deepcopy(stock)), stock)
    )
    assert ours.keys() == theirs.keys() and torch.equal(ours.sequences, theirs.sequences)
    assert_same(*(dict(enumerate(output.logits)) for output in (ours, theirs)))
    return ours, theirs


@each_family
def test_greedy_past_the_window_and_on_from_the_returned_cache(family, replays, launched):
    stock = tiny(family)
    outputs = assert_generates_as_stock(stock, patch(tiny(family, "sdpa"), strict=True), max_new_tokens=7)
    assert replays == ["step"] * 6
    assert ("few_rows_linear" in launched) != ON_GPU  # there, fp32 goes to cuBLAS
    mask = torch.nn.functional.pad(prompts()["attention_mask"], (0, 7), value=1)
    assert_same(*({0: stock(each.sequences[:, -1:], mask, None, each[-1]).logits} for each in outputs))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
        {"do_sample": True, "num_return_sequences": 2, "min_p": 0.1},
        {"no_repeat_ngram_size": 1, "bad_words_ids": [[5, 6]], "max_new_tokens": 1},
        {"eos_token_id": list(range(2, 30)), "min_new_tokens": 2, "max_new_tokens": 9},
    ],
    ids=["sampling", "several returned", "one token", "end tokens"],
)
def test_settings(options, replays):
    ours, theirs = assert_generates_as_stock(tiny("qwen2"), **options)
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-4, atol=1e-4)
    assert len(replays) >= len(ours.scores) - 1


def test_steps_past_the_end_leave_no_trace(replays):
    stock, found = tiny(num_hidden_layers=1), []
    options = {"do_sample": True, "eos_token_id": list(range(2, 62)), "min_new_tokens": 17, "max_new_tokens": 10**6}
    for model in (patch(copy.deepcopy(stock)), stock):
        found.append([*generate(model, **options), torch.rand(3, device=DEVICE)])
    assert all(map(torch.equal, *found))
    assert len(replays) > len(found[0][0]) - 8  # it did overrun


def test_the_callers_processor_criterion_and_streamer_get_stocks_calls(replays):
    def heard(model):
        calls = []

        class Streamer:
            put, end = lambda self, tokens: calls.append(tokens.tolist()), lambda self: calls.append("end")

        def processor(sequences, scores):
            calls.append(sequences.tolist())
            return scores.roll(1, 1)

        def criterion(sequences, scores, **_):
            calls.append(scores)
            return torch.tensor([sequences.shape[1] >= 10, sequences.shape[1] >= 11], device=DEVICE)

        hooks = {"logits_processor": [processor], "stopping_criteria": [criterion], "streamer": Streamer()}
        return generate(model, max_new_tokens=9, eos_token_id=63, **hooks).tolist(), calls

    assert heard(patch(tiny())) == heard(tiny()) and len(replays) == 3


def test_embeddings_positions_and_a_prompt_of_one_token(replays):
    stock = tiny("gemma3_text")
    embeddings = stock.model.embed_tokens(prompts()["input_ids"]).detach()
    assert_generates_as_stock(
        stock, inputs={"inputs_embeds": embeddings, "attention_mask": prompts()["attention_mask"]}
    )
    assert_generates_as_stock(stock, position_ids=torch.arange(8, device=DEVICE).expand(2, -1) % 5 + 3)
    assert_generates_as_stock(stock, inputs=prompts((1,), 1))
    assert len(replays) == 9


def test_the_cache_grows_and_a_sliding_layer_keeps_its_window_alone(replays, monkeypatch):
    monkeypatch.setattr(decode_runner, "FIRST_NEW_TOKENS", 1)
    monkeypatch.setattr(decode_runner, "_capacity", lambda tokens: tokens)
    model = patch(tiny("gemma2"))
    assert_generates_as_stock(tiny("gemma2"), model, prompts((2, 1), 2), max_new_tokens=8)
    assert [layer.shape[3] for (layer,) in state_of(model.model).runners[0].cache.layers] == [5, 9]


@pytest.mark.parametrize("options", [{}, {"shared_prefix": False}], ids=str)
def test_each_prompt_is_prefilled_once(options, replays):
    stock, model = tiny("gemma2"), patch(tiny("gemma2"), **options)
    outputs = assert_generates_as_stock(stock, model, do_sample=True, num_return_sequences=3)
    assert report(model).computed_tokens == (6 if options else 2) * 8 + 6 * 3
    mask = torch.nn.functional.pad(prompts()["attention_mask"].repeat_interleave(3, 0), (0, 4), value=1)
    assert_same(*({0: stock(each.sequences[:, -1:], mask, None, each[-1]).logits} for each in outputs))


@pytest.mark.parametrize("graphs", [False, True])
def test_finished_rows_are_not_computed(graphs, replays, monkeypatch):
    monkeypatch.setattr(decode_runner, "FIRST_NEW_TOKENS", 4)  # so that the cache also grows afterwards
    monkeypatch.setattr(decode_runner, "_capacity", lambda tokens: tokens)
    options = {"do_sample": True, "eos_token_id": list(range(2, 16)), "max_new_tokens": 100, "num_return_sequences": 5}
    stock, model = tiny(num_hidden_layers=1), patch(tiny(num_hidden_layers=1), cuda_graphs=graphs)
    ours, theirs = (generate(each, **options) for each in (model, stock))
    assert torch.equal(ours, theirs) and bool(replays) == graphs
    assert report(model).computed_tokens - 2 * 8 < 0.7 * 10 * (ours.shape[1] - 8)


@pytest.mark.parametrize("settings", [{}, {"r": 20}, {"rank_pattern": {"k_proj": 2}}], ids=str)
def test_adapters_run_inside_a_steps_products(settings, launched):
    stock = with_lora(tiny("qwen2", num_hidden_layers=1, layer_types=["full_attention"]).to(BF16), **settings).eval()
    forced = [lambda sequences, scores: scores * 0 + (torch.arange(64, device=DEVICE) == 7)]
    models = patch(copy.deepcopy(stock), cuda_graphs=False), stock, copy.deepcopy(stock).float()
    generate(models[0], max_new_tokens=2), launched.clear()  # the first call also compiles ahead
    found = [generate(each, prompts((20, 3), 20), logits_processor=forced, **DETAILED).logits for each in models]
    assert_accurate(*map(torch.stack, found))
    assert launched.count("few_rows_linear") == 3 * (6 if "rank_pattern" in settings else 8)


def test_graphs_are_reused_and_bounded(replays, monkeypatch):
    monkeypatch.setattr(decode_runner, "MOST_GRAPHS", 2)
    stock, model, seen = tiny(num_hidden_layers=1), patch(tiny(num_hidden_layers=1)), []
    for lengths in ((8, 3, 5), (4, 6, 2), (8, 3), (7, 7, 7), (5,), (1, 2)):
        assert_generates_as_stock(stock, model, prompts(lengths, max(lengths)), max_new_tokens=2)
        graphs = state_of(model.model).runners[0].graphs
        seen.append([*graphs.values()][-1])
    assert [seen.index(each) for each in seen] == [0, 0, 2, 0, 4, 5] and len(graphs) == 2


def test_weights_adapters_and_dtypes_change_between_calls(replays):
    stock = with_lora(tiny("gemma2"))
    stock.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model = patch(copy.deepcopy(stock))
    changes = [
        lambda model: None,
        lambda model: [parameter.data.mul_(0.9) for parameter in model.parameters()],
        lambda model: model.set_adapter("other"),
        lambda model: model.merge_adapter(),
        lambda model: model.to(BF16).float(),
        lambda model: setattr(model.config, "final_logit_softcapping", 0.5),
        lambda model: setattr(model.get_decoder().norm.weight, "data", model.get_decoder().norm.weight.data + 1),
    ]
    for change in changes:
        change(stock), change(model)
        assert_generates_as_stock(stock, model, max_new_tokens=2)
    with torch.inference_mode():
        assert_generates_as_stock(stock, model, max_new_tokens=2)
    assert_generates_as_stock(stock, model, max_new_tokens=2)
    assert len(replays) == 9


@pytest.mark.parametrize("end", ["train", "a pass with gradients", "unpatch", "del", "to"])
def test_the_memory_is_given_back(end):
    models = [patch(tiny(num_hidden_layers=1).eval())]
    generate(models[0], max_new_tokens=2)
    alive = weakref.ref(state_of(models[0].model).runners[0].cache)
    ends = {"train": models[0].train, "a pass with gradients": lambda: models[0](**batch()), "del": models.clear}
    ends["to"] = lambda: models[0].to("meta")
    ends.pop(end, lambda: unpatch(models[0]))()
    ends.clear()
    if end == "del":
        gc.collect()
    assert alive() is None


ORDINARY = {
    "beams": lambda: {"num_beams": 2},
    "own cache": lambda: {"past_key_values": DynamicCache()},
    "static cache": lambda: {"cache_implementation": "static", "disable_compile": True},
    "no cache": lambda: {"use_cache": False},
    "hidden states": lambda: {"output_hidden_states": True},
    "lookup": lambda: {"inputs": prompts((8,)), "prompt_lookup_num_tokens": 2},
    "assistant": lambda: {"inputs": prompts((8,)), "assistant_model": patch(tiny(num_hidden_layers=1))},
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_what_a_graph_cannot_serve_takes_the_ordinary_loop_on_fused_layers(kind, replays, launched):
    ours, stock = (generate(model, **ORDINARY[kind](), max_new_tokens=3) for model in (patch(tiny()), tiny()))
    assert torch.equal(ours, stock) and not replays and "head_rope_forward" in launched


@pytest.mark.parametrize("path", ["", "model", "model.embed_tokens", "model.layers.0", "model.layers.1.mlp", "lm_head"])
def test_a_hook_runs_at_every_step(path, replays, caplog):
    model, calls = patch(tiny()), []
    model.get_submodule(path).register_forward_hook(lambda *_: calls.append(1))
    assert_generates_as_stock(tiny(), model, max_new_tokens=2)
    assert len(calls) == 2 and not replays and "takes transformers' loop" in caplog.text
    assert not report(model)["generate"].modules


def test_right_padding_dynamic_rotary_and_the_switch(replays):
    inputs = {name: padded((8, 5), length=8)[name] for name in ("input_ids", "attention_mask")}
    assert_generates_as_stock(tiny(attention="sdpa"), inputs=inputs, max_new_tokens=2)
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    assert_generates_as_stock(tiny(rope_parameters=rope, max_position_embeddings=8), max_new_tokens=3)
    assert_generates_as_stock(tiny(), patch(tiny(), fast_generate=False), max_new_tokens=2)
    assert not replays


def test_a_model_that_was_set_up_for_checkpointing(replays):
    stock = with_lora(tiny())
    stock.gradient_checkpointing_enable()
    assert_generates_as_stock(stock.eval(), max_new_tokens=2)
    assert len(replays) == 1


def test_stop_strings(replays):
    words = tokenizers.models.BPE({chr(48 + i): i for i in range(64)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Fuse()
    inputs = prompts((8,))
    stop = tokenizer.decode(generate(tiny(), inputs)[0, 9])
    ours, _ = assert_generates_as_stock(tiny(), inputs=inputs, stop_strings=[stop], tokenizer=tokenizer)
    assert ours.sequences.shape[1] <= 10 and replays


def test_a_pad_token_outside_the_vocabulary(replays):
    options = {"eos_token_id": list(range(2, 62)), "min_new_tokens": 17, "max_new_tokens": 40, "pad_token_id": -1}
    models = patch(tiny(num_hidden_layers=1)), tiny(num_hidden_layers=1)
    assert torch.equal(*(generate(each, prompts((2,), 2), repetition_penalty=1.1, **options) for each in models))


def test_a_forward_of_ones_own_and_attention_that_is_not_causal(replays):
    class Cooled(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask, **rest):
            return super().forward(input_ids, attention_mask.to(self.device), **rest)

    assert_generates_as_stock(Cooled(tiny().config).to(DEVICE), max_new_tokens=2)
    assert_generates_as_stock(tiny(attention="sdpa"), max_new_tokens=2, is_causal=False)
    assert_generates_as_stock(tiny(attention="sdpa", is_causal=False), max_new_tokens=2)
    assert not replays


def test_layers_that_the_kernels_cannot_take_cost_no_second_prefill():
    assert "without autocast" in report(patch(with_lora(tiny().half())))["generate"].notes[0]


@pytest.mark.gpu
def test_threads_that_capture_at_the_same_time():
    model, inputs, expected = patch(tiny()), prompts(), generate(tiny())
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(
            torch.equal(each, expected)
            for each in pool.map(lambda _: model.generate(**inputs, max_new_tokens=4), range(8))
        )


@pytest.mark.gpu
def test_threads_sample_in_either_loop_while_others_capture():
    model = patch(tiny())

    def request(index):
        options = {"use_cache": False} if index % 3 == 0 else {}
        return model.generate(**prompts((3,) * (1 + index), 3), do_sample=True, max_new_tokens=24, **options).shape

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(request, range(18))) == [(1 + index, 27) for index in range(18)]


@pytest.mark.parametrize("failure", ["no memory", pytest.param("a wait", marks=pytest.mark.gpu)])
def test_a_failed_capture_costs_only_speed(failure, replays, monkeypatch, caplog):
    def waiting(function, pool, record=capture.capture):
        def step():
            function(), torch.ones(1, device=DEVICE).item()

        return record(step, pool)

    with monkeypatch.context() as patches:
        failing = mock.Mock(side_effect=waiting if failure == "a wait" else torch.OutOfMemoryError)
        patches.setattr(capture, "capture", failing)
        model = patch(tiny())
        for _ in range(2):
            assert_generates_as_stock(tiny(), model, do_sample=True)
    assert failing.call_count == 1 and not replays and "their capture raised" in caplog.text
    assert_generates_as_stock(tiny(), do_sample=True)
    assert len(replays) == 3


def test_after_an_error_and_from_another_thread(replays):
    model, inner = patch(tiny(num_hidden_layers=1)), []
    expected = generate(tiny(num_hidden_layers=1))

    def interrupting(sequences, scores):
        if sequences.shape[1] == 9:
            thread = threading.Thread(target=lambda: inner.append(generate(model)))
            thread.start(), thread.join()
        if sequences.shape[1] == 11:
            inner.append(sequences)
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(model, logits_processor=[interrupting])
    assert torch.equal(inner[0], expected) and torch.equal(inner[1], expected[:, :11])
    assert torch.equal(generate(model), expected)


@pytest.mark.parametrize(
    ("family", "dtype", "rows"),
    [("llama", BF16, 2), ("qwen2", FP16, 17), ("qwen3", "autocast", 2), ("gemma2", BF16, 2), ("gemma3_text", BF16, 33)],
)
def test_half_precision_step_by_step(family, dtype, rows, replays):
    stock = tiny(family) if dtype == "autocast" else tiny(family).to(dtype)
    forced = [lambda sequences, scores: scores * 0 + (torch.arange(64, device=DEVICE) == sequences.shape[1] * 5)]
    found = []
    for model in (patch(copy.deepcopy(stock)), stock, copy.deepcopy(stock).float()):
        with torch.autocast(DEVICE, BF16, enabled=dtype == "autocast" and len(found) < 2):
            inputs = prompts((6, *(3,) * (rows - 1)), 6)
            found.append(
                torch.stack(generate(model, inputs, logits_processor=forced, max_new_tokens=3, **DETAILED).logits)
            )
    for step in zip(*found, strict=True):
        assert_accurate(*step)
    assert len(replays) == 2


@pytest.mark.gpu
def test_the_host_does_not_wait_for_each_token():
    model, options = patch(tiny("gemma3_text")), {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}
    options |= {"eos_token_id": 2, "min_new_tokens": 256, "max_new_tokens": 256}
    generate(model, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(model, **options)
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == 255
    assert names.count("cudaStreamSynchronize") < 16 and names.count("cudaEventSynchronize") < 64


@pytest.mark.skipif(ON_GPU, reason="downloads a model, and GPU machines are often offline")
def test_the_pretrained_smollm2_through_a_pipeline(replays, monkeypatch):
    name, options = "HuggingFaceTB/SmolLM2-135M-Instruct", {"dtype": torch.float32}
    monkeypatch.setattr("liger_patch.kernels.few_rows.MOST_ROWS", 0)  # as for fp32 on a GPU, and far quicker here
    models = AutoLigerModel.from_pretrained(name, **options), AutoModelForCausalLM.from_pretrained(name, **options)
    pipes = [
        transformers.pipeline("text-generation", each, tokenizer=AutoTokenizer.from_pretrained(name)) for each in models
    ]
    ours, stock = (pipe("The capital of France", max_new_tokens=4, do_sample=False) for pipe in pipes)
    assert ours == stock and "Paris" in ours[0]["generated_text"] and len(replays) == 3
