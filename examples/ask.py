"""Asks a question with and without a trained adapter: python examples/ask.py ADAPTER_FOLDER QUESTION"""

import sys

import torch
import transformers
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig


def main(folder: str, question: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    adapter = PeftConfig.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(
        adapter.base_model_name_or_path, revision=adapter.revision, dtype=torch.float32
    )
    model = PeftModel.from_pretrained(base, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    generation = GenerationConfig.from_pretrained(folder, max_new_tokens=60, do_sample=False)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )

    def answer() -> str:
        tokens = model.generate(**prompt, generation_config=generation)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    print(f"\nQuestion: {question}")
    with model.disable_adapter():
        print(f"Before:   {answer()}")
    print(f"After:    {answer()}")


if __name__ == "__main__":
    # PEFT would import bitsandbytes, which asks the Hub for a kernel and complains, although nothing is quantised here.
    sys.modules["bitsandbytes"] = None
    main(*sys.argv[1:])
