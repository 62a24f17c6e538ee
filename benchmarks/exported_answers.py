"""Counts the prompts for which transformers, given a LoRA run's exports, generates the answer that `predict` gives.

python benchmarks/exported_answers.py RUN PROMPTS_CSV
"""

import json
import sys
from pathlib import Path

import pandas as pd
import peft
import torch
import transformers

from fl_experiments import predict_file


def main(run: Path, file: Path) -> None:
    most = json.loads((run / "config.json").read_text())["config"]["eval"]["max_new_tokens"]
    ours = predict_file(run, file)["answer"]
    prompts = pd.read_csv(file)["prompt"].str.strip().tolist()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "pretrained", padding_side="left")
    if transformers.AutoConfig.from_pretrained(run / "pretrained").is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
        inputs = tokenizer(prompts, padding=True, padding_side="right", return_tensors="pt")
        start = 0
    else:
        auto = transformers.AutoModelForCausalLM
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        start = inputs["input_ids"].shape[1]
    base = auto.from_pretrained(json.loads((run / "adapter/base.json").read_text())["name"], dtype=torch.float32)
    nets = {"pretrained": auto.from_pretrained(run / "pretrained")}
    nets["adapter"] = peft.PeftModel.from_pretrained(base, run / "adapter")
    for name, net in nets.items():
        ids = net.generate(**inputs, max_new_tokens=most, do_sample=False)[:, start:]
        theirs = [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]
        print(f"{name}: {(ours == theirs).sum()} of {len(ours)} answers are the same")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
