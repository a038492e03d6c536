"""Print a model's answer as it is written. The call is transformers' own; only the loading differs."""

import io
import sys
import time
from pathlib import Path

import torch
from transformers import TextStreamer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, this file is in no package

from examples.common import ON_GPU, model_parser, positive, read_tokenizer, without_traceback
from liger_patch import AutoLigerModel


def main() -> None:
    parser = model_parser(__doc__)
    parser.add_argument("prompts", nargs="*", default=["What makes a GPU fast?"], help="each is answered in turn")
    parser.add_argument("--tokens", type=positive, default=200, help="the most that an answer may have")
    args = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows writes to a file or pipe in a code page with few characters
        sys.stdout.reconfigure(encoding="utf-8")
    with without_traceback("stream"):
        tokenizer = read_tokenizer(args.model)
        model = AutoLigerModel.from_pretrained(args.model, dtype="auto" if ON_GPU else torch.float32)
    model.to("cuda" if ON_GPU else "cpu")

    for prompt in args.prompts:  # the first also compiles the kernels and captures the graph
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        if not inputs["input_ids"].numel():
            raise SystemExit(f"stream: the prompt {prompt!r} has no tokens, so there is nothing to continue")
        streamer, start = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), time.perf_counter()
        output = model.generate(**inputs.to(model.device), max_new_tokens=args.tokens, streamer=streamer)
        count = output.shape[1] - inputs["input_ids"].shape[1]
        print(f"[{count} tokens, {count / (time.perf_counter() - start):.0f} a second]", file=sys.stderr)


if __name__ == "__main__":
    main()
