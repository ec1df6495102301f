"""Tiny random models with a real tokenizer and chat template, and rows to train them on."""

import json
import random

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from finetune_worker.compat.hub_kernels import forbid_hub_kernels

# The tests' own calls of transformers and PEFT would ask the Hub for them.
forbid_hub_kernels()

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Prime, so that no number of ranks divides it.
VOCABULARY = 263
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
DELTA_NET |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
# Models that leave the plainest path: their family, their settings, and whether their sequences are packed.
SPECIAL_PATHS = {
    "soft-caps": ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}, True),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "sliding_window": 12}, True),
    "padded": ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
}
# On some CPUs bitsandbytes' own layer is wrong unless each row is a whole number of blocks.
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
WORDS = ["pod", "node", "save", "step", "loss", "rank", "a", "the", "naïve", "数"]


def byte_level(symbols):
    """A tokenizer without merges, whose ids are the symbols' places."""
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def byte_tokenizer(template=CHAT_TEMPLATE):
    """A token for each byte."""
    tokenizer = byte_level(BYTES)
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def save_tiny_model(folder, family="llama", dtype=torch.float32, template=CHAT_TEMPLATE, seed=0, **config):
    tokenizer = byte_tokenizer(template)
    tokens = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    given = SIZES | {"tie_word_embeddings": True} | config
    settings = {name: value for name, value in given.items() if value is not None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings, **tokens))
    for weight in model.parameters():
        # Norms of one and biases of zero would hide a tensor that was never loaded.
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) * 0.1
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter(folder, base, config=None, **lora):
    """As PEFT saves one that has been trained: none of its tensors has its initial value."""
    torch.manual_seed(1)
    config = config or LoraConfig(**{"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "v_proj"], **lora})
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.05
    model.save_pretrained(folder)
    return folder


def chats(count, seed=0):
    """Of one or two exchanges, and of very different lengths."""
    draw = random.Random(seed)

    def turn(role):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(1, 6)))}

    return [
        {"messages": [turn(role) for _ in range(draw.randint(1, 2)) for role in ("user", "assistant")]}
        for _ in range(count)
    ]


def pairs(count):
    """Conversations as prompts. The better answer has no long word."""
    draw = random.Random(0)

    def answer(words):
        return " ".join(draw.choices(words, k=draw.randint(1, 5)))

    prompts = (chat["messages"][:-1] for chat in chats(count))
    return [{"prompt": prompt, "chosen": answer(WORDS[6:]), "rejected": answer(WORDS[:6])} for prompt in prompts]


def prompts(count):
    return [{"prompt": chat["messages"][0]["content"], "bonus": index % 3} for index, chat in enumerate(chats(count))]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows), encoding="utf-8")
    return path
