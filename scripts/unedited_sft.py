"""A tiny TRL fine-tune for `check-install`. Until its checks at the end, it knows nothing of liger_patch."""

import json
import sys
from pathlib import Path

from datasets import load_dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

TEXTS = ["the cat sat on the mat", "the dog sat"]
words = ["<pad>", "</s>", *sorted({word for text in TEXTS for word in text.split()})]
splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="</s>")
Path("texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))

set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(words), pad_token_id=0, bos_token_id=None, eos_token_id=1, **sizes))
steps = {"max_steps": 3, "learning_rate": 0.02, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
config = SFTConfig("out", use_liger_kernel=True, use_cpu=True, bf16=False, report_to="none", **steps)
texts = load_dataset("json", data_files="texts.jsonl", split="train")
trainer = SFTTrainer(model, config, train_dataset=texts, processing_class=tokenizer)
trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert losses[-1] < losses[0] - 0.1, f"the loss did not fall: {losses}"
package = sys.modules["liger_patch"]
assert Path(package.__file__).is_relative_to(Path(sys.prefix).resolve()), f"liger_patch comes from {package.__file__}"
report = package.report(model)
assert report["layer"].modules and report.computed_tokens == 11, report  # nine words and two ends, with no padding
