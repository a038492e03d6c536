"""A tiny run of examples/distributed.py, and what it must leave behind."""

from transformers import AutoModelForCausalLM

from tests.hf.models import config_for


def options(folder):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = config_for("qwen3", vocab_size=400, num_hidden_layers=1, tie_word_embeddings=True, **heads)
    (folder / "config").mkdir(parents=True)
    config.to_json_file(folder / "config/config.json")
    (folder / "text.txt").write_text("The kernel reads each byte once, and the gradient is the same. " * 60)
    paths = ["--model", folder / "config", "--data", folder / "text.txt", "--output", folder / "out"]
    sizes = ["--steps", 2, "--batch-size", 1, "--length", 16, "--learning-rate", 0.01]
    return [*map(str, paths + sizes), "--from-scratch"]


def check(folder, printed):
    assert "FSDP" in printed and "triton decoder layer" in printed and "triton linear_cross_entropy" in printed, printed
    first, last = (float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step"))
    assert last < first - 0.1, printed
    model, faults = AutoModelForCausalLM.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(faults.values()) and (model.model.norm.weight != 1).any()
