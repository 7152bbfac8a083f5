"""Trains a small Llama on one long sequence that is split between processes.

    torchrun --standalone --nproc-per-node 2 examples/long_llama.py

Any number of processes prints the same losses.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

import headwise.distributed


def ring_attention(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, scaling: float, dropout: float, **_: Any
) -> tuple[Tensor, None]:
    output = headwise.distributed.attention(q, k, v, layout="zigzag", causal=True, scale=scaling, dropout=dropout)
    return output.transpose(1, 2), None


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small Llama on one long sequence.")
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cuda", action="store_true", help="use a GPU for each process, and NCCL")
    arguments = parser.parse_args()
    if arguments.cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = "cuda" if arguments.cuda else "cpu"
    dist.init_process_group("nccl" if arguments.cuda else "gloo")

    # One seed gives every rank the same weights and text.
    torch.manual_seed(0)
    AttentionInterface.register("ring", ring_attention)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=arguments.length,
        attn_implementation="ring",
    )
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    text = torch.randint(256, (97,)).repeat(arguments.length // 97 + 1)[: arguments.length + 1]

    # Labels are shifted before they are cut, and rotary positions are those of the whole sequence.
    tokens, labels, positions = (
        headwise.distributed.shard(x[None], dim=1, layout="zigzag").to(device)
        for x in (text[:-1], text[1:], torch.arange(arguments.length))
    )
    for step in range(arguments.steps):
        logits = model(tokens, position_ids=positions, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0], labels[0], reduction="sum") / arguments.length
        loss.backward()
        # Each rank has its own tokens' share of the loss and of the gradient.
        for share in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(share)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
