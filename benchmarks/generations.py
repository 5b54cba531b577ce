"""What each candidate of an exploration writes, to read beside its figures.

python -m benchmarks.generations SOURCE EXPLORED_DIR [energy-28 ...]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import reap_hub

PROMPTS = (
    "What is the capital of France? Answer in one sentence.",
    "Why is the sky blue? Answer in two sentences.",
    "Write a Python function that reverses a string. Give only the code.",
    "A train covers 180 km in 2 hours. What is its speed?",
    "Who wrote Romeo and Juliet, and what is it about?",
    "¿Cuál es el río más largo de Sudamérica?",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("explored", type=Path)
    parser.add_argument("names", nargs="*", help="by default, all")
    args = parser.parse_args()
    report = reap_hub.Report.from_json((args.explored / "reap_report.json").read_bytes())
    for candidate in report.explored:
        criterion, keep = candidate.criterion, candidate.size.experts
        if args.names and f"{criterion}-{keep}" not in args.names:
            continue
        recipe = reap_hub.Recipe(
            scores=str(args.explored), criterion=criterion, keep=keep, no_eval=True
        )
        with tempfile.TemporaryDirectory() as folder:
            reap_hub.prune(args.source, folder, recipe)
            tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        written = model.generate(**inputs, max_new_tokens=48, do_sample=False)
        print(f"\n{criterion}, {keep} experts")
        for tokens in written[:, inputs["input_ids"].shape[1] :]:
            print(" ", repr(tokenizer.decode(tokens, skip_special_tokens=True)), flush=True)


if __name__ == "__main__":
    main()
