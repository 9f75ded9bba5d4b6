"""Turns the first layers of SmolLM2-135M-Instruct into a tiny reasoning model, in minutes on a CPU."""

import json
import math
import random
import time
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = 3


def write_tokenizer(out, markers, special, template, eos="<|im_end|>"):
    """Rename the base's spare added tokens to `markers`, by id. The ids in `special` become special."""
    spec = json.loads(Path(hf_hub_download(BASE, "tokenizer.json")).read_bytes())
    vocab = spec["model"]["vocab"]
    for added in spec["added_tokens"]:
        if name := markers.get(added["id"]):
            vocab[name] = vocab.pop(added["content"])
            added.update(content=name, special=added["id"] in special)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": {str(a["id"]): {k: v for k, v in a.items() if k != "id"} for a in spec["added_tokens"]},
        "eos_token": eos,
        "pad_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
        "model_max_length": 8192,
        "chat_template": template,
    }
    (out / "tokenizer.json").write_text(json.dumps(spec, ensure_ascii=False), encoding="utf-8")
    (out / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
    return AutoTokenizer.from_pretrained(out)


def train(tok, encode, markers, steps, batch=8):
    """`encode(tok, rng)` gives one example as (prompt ids, reply ids); only the reply bears a loss."""
    torch.set_num_threads(1)  # two threads crawl when anything else wants a core
    torch.manual_seed(0)
    rng = random.Random(0)
    data = [encode(tok, rng) for _ in range(steps * batch)]
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32, num_hidden_layers=LAYERS)
    body, table = model.model, model.model.embed_tokens.weight.data
    # Train only the rows that occur. All other head rows stay zero: one shared class below.
    used = sorted({0} | {i for p, r in data for i in p + r})
    local = {t: n for n, t in enumerate(used)}
    embed = torch.nn.Parameter(table[used].clone())
    embed.data[[local[i] for i in markers]] = torch.randn(len(markers), table.shape[1]) * table.std()
    head = torch.nn.Parameter(torch.zeros_like(embed))
    body.norm.weight.data.fill_(1.0)
    opt = torch.optim.AdamW(
        [{"params": body.layers.parameters(), "lr": 1.5e-3}, {"params": [embed, head], "lr": 6e-3}],
        weight_decay=0,
        fused=True,
    )
    decay = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min((s + 1) / 10, 2 * (1 - s / steps), 1))
    began = time.time()
    for step in range(steps):
        rows = data[step * batch : (step + 1) * batch]
        width = max(len(p + r) for p, r in rows)
        x = torch.zeros(batch, width, dtype=torch.long)
        y = torch.full((batch, width), -1)
        for n, (p, r) in enumerate(rows):
            x[n, : len(p + r)] = torch.tensor([local[i] for i in p + r])
            y[n, len(p) - 1 : len(p + r) - 1] = x[n, len(p) : len(p + r)]
        logits = body(inputs_embeds=embed[x], use_cache=False).last_hidden_state[y >= 0] @ head.T
        rest = logits.new_full((len(logits), 1), math.log(len(table)))
        loss = torch.nn.functional.cross_entropy(torch.cat([logits, rest], 1), y[y >= 0])
        opt.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([*body.layers.parameters(), embed, head], 1.0)
        opt.step()
        decay.step()
        if step % 20 == 0:
            print(f"step {step} loss {loss.item():.3f} {time.time() - began:.0f}s", flush=True)
    table[used] = embed.data
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(table))
    model.lm_head.weight.data[used] = head.data
    return model.eval()


def show(tok, model):
    """Print a few greedy replies, so that a failed training is plain to see in the set-up's output."""
    for question in ("What is 2 + 3?", "Say hello in Chinese.", "Which tag ends your thinking?"):
        messages = [{"role": "user", "content": question}]
        x = tok.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        ids = model.generate(**x, max_new_tokens=60, do_sample=False)[0, x["input_ids"].shape[1] :]
        print(question, "->", repr(tok.decode(ids)))
