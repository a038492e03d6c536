import itertools
import json
import sys

import peft
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from examples import lora_chat
from tests.hf.models import tiny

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


def shown(turns, template, length=1024):
    """Each row's text, with what is labelled in braces."""
    tokenizer, texts = tokenizer_with(template), []
    for row in lora_chat.encode({"a.jsonl, line 7": turns}, tokenizer, length)[0]:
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


@pytest.mark.parametrize("content", [f"\n{RECORD}\n\n{RECORD}", f" [\n{RECORD},\n\n {RECORD}\n]\n"])
def test_jsonl_and_arrays_are_read_with_bom_crlf_and_blank_lines(content, tmp_path):
    (tmp_path / "a.json").write_text(content, "utf-8-sig", newline="\r\n")
    chats = lora_chat.read_chats(tmp_path / "a.json")
    assert list(chats.values()) == [CHAT, CHAT] and [place.split("line ")[1][0] for place in chats] == ["2", "4"]


@pytest.mark.parametrize("frame", ["{}\n{}", "[{},\n{}]"])
@pytest.mark.parametrize(
    "record",
    ["{broken", "1", '{"text": "x"}']
    + [json.dumps({"messages": turns}) for turns in ([], ["x"], chat("a"), chat("a", None), chat("a", "b")[1:])],
)
def test_a_bad_record_is_named_by_its_line(frame, record, tmp_path):
    (tmp_path / "a.json").write_text(frame.format(RECORD, record))
    with pytest.raises(ValueError, match=r"a\.json, line 2"):
        lora_chat.read_chats(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("tokenizer", "options", "complaint"),
    [
        ({}, "--data missing.jsonl", "No such file.*missing.jsonl"),
        ({"template": None}, "", "no chat template"),
        ({"pad_token": None}, "", "no pad token"),
        ({"pad_token": None}, "--pad-token <unheard>", "not a token"),
        ({"pad_token": None}, "--pad-token <end> --length 2", "Python reference.*--length 2"),
    ],
)
def test_bad_input_stops_the_run_before_the_model_loads(tokenizer, options, complaint, tmp_path, monkeypatch):
    tokenizer_with(**tokenizer).save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lora_chat", "--model", "model", *options.split()])
    with pytest.raises(SystemExit, match=complaint):
        lora_chat.main()


@pytest.mark.parametrize("options", ["", "--checkpointing --dropout 0.1"])
def test_it_learns_and_saves_what_stock_peft_loads(options, tmp_path, monkeypatch, capsys):
    tokenizer = tokenizer_with()
    for part in (tokenizer, tiny(vocab_size=len(tokenizer), num_hidden_layers=1)):
        part.save_pretrained(tmp_path / "model")
    chats = [chat("Say yes" + "!" * count, "yes") for count in range(5)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": turns}) for turns in chats))
    options += " --model model --data a.jsonl --output out --steps 4 --batch-size 2 --rank 4 --learning-rate 0.02"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["lora_chat", *options.split()])
    lora_chat.main()
    printed = capsys.readouterr().out
    before, after = (float(line.split()[-1]) for line in printed.splitlines() if line.startswith("held-out loss"))
    assert after < before - 0.5 and "lora         triton" in printed
    stock = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "out")
    rows = [rows[0] for rows in lora_chat.encode(dict(enumerate(chats)), tokenizer, 99)]
    losses = [stock(**{key: torch.tensor([row[key]]) for key in row}).loss.item() for row in rows]
    assert min(abs(loss - after) for loss in losses) < 0.05  # one of them was the held-out chat
