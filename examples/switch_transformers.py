"""Train a transformers model through Headwise, generate with it, and read its attention maps."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import headwise.transformers

torch.manual_seed(0)
config = LlamaConfig(vocab_size=50, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
# The switch. from_pretrained takes the same argument.
model = AutoModelForCausalLM.from_config(config, attn_implementation="headwise")

counting = torch.arange(3, 50)[None]
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for _ in range(40):
    optimizer.zero_grad()
    model(counting, labels=counting).loss.backward()
    optimizer.step()

print("It counts on:", model.eval().generate(counting[:, :3], max_new_tokens=8)[0].tolist())
print("One layer's maps:", list(model(counting, output_attentions=True).attentions[0].shape))
print("Kernel calls:", headwise.call_counts())
