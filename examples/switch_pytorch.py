"""Train a PyTorch model through Headwise, with padding and dropout."""

import torch

import headwise.torch

torch.manual_seed(0)
model = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
headwise.torch.convert(model)  # The switch. The optimizer above goes on working.

x = torch.randn(8, 50, 64)
padding = torch.arange(50) >= torch.randint(20, 51, (8, 1))
for step in range(30):
    loss = (model(x, src_key_padding_mask=padding) - x.roll(1, 1))[~padding].square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"Step {step}: loss {loss.item():.3f}")

# Code that calls the function itself switches by importing ours.
q = torch.randn(2, 4, 100, 16)
ours = headwise.torch.scaled_dot_product_attention(q, q, q, is_causal=True)
stock = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
print(f"Difference from PyTorch {(ours - stock).abs().max():.0e}; kernel calls {headwise.call_counts()}")
