import itertools
import json
import sys

import peft
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from examples import data, lora_chat
from liger_patch import report
from tests.hf.models import tiny
from tests.support import ON_GPU
from tests.test_example_data import saved

PROMPT = "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<s>{{ m.role + '\n' + m.content }}<end>\n{% endfor %}"
CHATML = TURNS + PROMPT
# As Qwen3's: only the last answer has its reasoning, or an empty block in place of it.
THINKING = (
    "{% for m in messages %}<s>{{ m.role + '\n' }}{% if m.role == 'assistant' and loop.last %}"
    "{{ '' if '</think>' in m.content else '<think></think>' }}{{ m.content }}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}<end>\n{% endfor %}" + PROMPT
)
# As Mistral's: the prompt's closing mark is all the header that an answer has.
BRACKETS = (
    "<s>{% for m in messages %}"
    "{{ m.content | trim + '<end>' if m.role == 'assistant' else '[INST]' + m.content + '[/INST]' }}{% endfor %}"
)


def chat(*turns):
    return [{"role": role, "content": turn} for role, turn in zip(itertools.cycle(("user", "assistant")), turns)]


CHAT = [{"role": "system", "content": "Be brief."}, *chat("Say yes", "yes", "And é?", "é, assistant", "Thanks")]
RECORD = json.dumps({"messages": CHAT})


def tokenizer_with(template=CHATML, pad_token="<end>"):
    learnt = ByteLevelBPETokenizer()
    learnt.train_from_iterator([RECORD] * 2, 300, show_progress=False, special_tokens=["<end>", "<s>"])
    return PreTrainedTokenizerFast(tokenizer_object=learnt._tokenizer, pad_token=pad_token, chat_template=template)


def run(script, options, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [script.__name__, *options.split()])
    script.main()


def shown(sample, template, length=1024):
    """Each row's text, with what is labelled in braces."""
    tokenizer, texts = tokenizer_with(template), []
    sample = sample if isinstance(sample, data.Sample) else data.from_chat("a.jsonl, line 7", sample)
    for row in lora_chat.encode([sample], tokenizer, length)[0]:
        assert all(label in (token, -100) for token, label in zip(row["input_ids"], row["labels"], strict=True))
        texts.append("")
        for ignored, run in itertools.groupby(enumerate(row["input_ids"]), lambda p, row=row: row["labels"][p[0]] < 0):
            text = tokenizer.decode([token for _, token in run])
            texts[-1] += text if ignored else "{" + text + "}"
    return texts


@pytest.mark.parametrize("template", [CHATML, TURNS + "{{ '' if add_generation_prompt else '<s>' }}" + PROMPT])
def test_every_answer_is_labelled_through_its_end_of_turn_and_nothing_else_is(template):
    assert shown(CHAT, template) == [
        "<s>system\nBe brief.<end>\n<s>user\nSay yes<end>\n<s>assistant\n{yes<end>}\n"
        "<s>user\nAnd é?<end>\n<s>assistant\n{é, assistant<end>}"
    ]


def test_answers_that_the_template_rewrites_later_get_their_own_rows():
    assert shown(chat("a", "<think>hm</think>b", "c", "d"), THINKING) == [
        "<s>user\na<end>\n<s>assistant\nb<end>\n<s>user\nc<end>\n<s>assistant\n{<think></think>d<end>}",
        "<s>user\na<end>\n<s>assistant\n{<think>hm</think>b<end>}",
    ]


def test_a_template_without_headers_that_trims_its_answers():
    assert shown(chat("a", " b ", "c", ""), BRACKETS) == ["<s>[INST]a[/INST]{b<end>}[INST]c[/INST]{<end>}"]


@pytest.mark.parametrize(
    ("template", "length", "complaint"),
    [
        (TURNS, 1024, "no generation prompt"),
        (TURNS + PROMPT.replace("assistant", "model"), 1024, "does not write an answer after"),
        ("{{ raise_exception('System role not supported') }}", 1024, "System role not supported"),
        (CHATML, 5, "no answer starts within --length 5"),
    ],
)
def test_what_cannot_be_labelled_is_refused_by_its_line(template, length, complaint):
    with pytest.raises(ValueError, match=f"a.jsonl, line 7: .*{complaint}"):
        shown(CHAT, template, length)


def test_a_long_chat_is_cut_and_counted(capsys):
    (text,) = shown(chat("a", "b" * 99, "c", "d"), CHATML, 30)
    assert text.endswith("bb}") and "1 of 1 chats" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "template", "expected"),
    [
        ({"text": "All of it"}, None, "{All of it}"),
        ({"prompt": "a", "completion": "b"}, BRACKETS, "<s>[INST]a[/INST]{b<end>}"),
        ({"prompt": chat("a", "b", "c"), "completion": "d"}, BRACKETS, "<s>[INST]a[/INST]b<end>[INST]c[/INST]{d<end>}"),
        (
            {"prompt": "a", "completion": chat("a", "b", "c", "d")[1:]},
            BRACKETS,
            "<s>[INST]a[/INST]{b<end>}[INST]c[/INST]{d<end>}",
        ),
    ],
)
def test_text_is_labelled_throughout_and_a_prompt_nowhere(record, template, expected, tmp_path):
    sample, _ = lora_chat.read_chats(saved(tmp_path, {"text": " "}, record, record))
    assert shown(sample, template) == [expected]


@pytest.mark.parametrize(
    ("tokenizer", "options", "complaint"),
    [
        ({}, "--data a.jsonl", "a.jsonl: found 1 to train on"),
        ({"template": None}, "", "^lora_chat: model has no chat template"),
        ({"pad_token": None}, "", "no pad token"),
        ({"pad_token": None}, "--pad-token <unheard>", "not a token"),
        ({"pad_token": None}, "--pad-token <end> --length 2", "Python reference.*--length 2"),
    ],
)
def test_bad_input_stops_the_run_before_the_model_loads(tokenizer, options, complaint, tmp_path, monkeypatch):
    tokenizer_with(**tokenizer).save_pretrained(tmp_path / "model")
    saved(tmp_path, {"messages": CHAT})
    with pytest.raises(SystemExit, match=complaint):
        run(lora_chat, f"--model model {options}", tmp_path, monkeypatch)


@pytest.mark.parametrize("options", ["", "--checkpointing --dropout 0.1"])
def test_it_learns_and_saves_what_stock_peft_loads(options, tmp_path, monkeypatch, capsys, backend):
    def report_and_leave_the_interpreter(model):  # tests/hf/test_lora.py holds the kernels to the references
        text = str(report(model))
        backend("triton" if ON_GPU else "torch")
        return text

    monkeypatch.setattr(lora_chat, "report", report_and_leave_the_interpreter)
    tokenizer = tokenizer_with()
    for part in (tokenizer, tiny(vocab_size=len(tokenizer), num_hidden_layers=1)):
        part.save_pretrained(tmp_path / "model")
    chats = [chat("Say yes" + "!" * count, "yes") for count in range(5)]
    path = saved(tmp_path, *({"messages": turns} for turns in chats))
    options += " --model model --data a.jsonl --output out --steps 4 --batch-size 2 --rank 4 --learning-rate 0.02"
    run(lora_chat, options, tmp_path, monkeypatch)
    printed = capsys.readouterr().out
    before, after = (float(line.split()[-1]) for line in printed.splitlines() if line.startswith("held-out loss"))
    assert after < before - 0.5 and "lora         triton" in printed
    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "out")
    rows = [rows[0] for rows in lora_chat.encode(lora_chat.read_chats(path), tokenizer, 99)]
    losses = [stock(**{key: torch.tensor([row[key]]) for key in row}).loss.item() for row in rows]
    assert min(abs(loss - after) for loss in losses) < 0.05  # one of them was the held-out chat
