// Causal attention on three tokens, and then a layer that generates with a cache.
#include <headwise/headwise.h>

#include <iostream>
#include <vector>

int main() {
  const headwise::Dims shape{1, 3, 2};  // heads, length, head size
  const std::vector<float> zeros(6);
  const std::vector<float> values{3, 30, 5, 50, 10, 100};
  std::vector<float> output(6);
  headwise::attention({zeros.data(), shape}, {zeros.data(), shape}, {values.data(), shape},
                      {.output = {output.data(), shape}}, {.causal = true});
  std::cout << "Equal scores give running means: " << output[0] << ' ' << output[2] << ' ' << output[4] << '\n';

  const headwise::MultiHeadAttention layer(
      {.embed_dim = 64, .num_heads = 8, .kv_heads = 2, .rotary = headwise::Rotary{}});
  headwise::KVCache cache;
  std::vector<float> token(64, 1);
  std::vector<float> next(64);
  for (int step = 0; step < 5; ++step) {
    layer.forward({.x = {token.data(), {1, 64}}, .cache = &cache}, {.output = {next.data(), {1, 64}}},
                  {.causal = true});
    token.swap(next);
  }
  std::cout << "The cache holds " << cache.length() << " tokens\n";
  return output[2] == 4 && cache.length() == 5 ? 0 : 1;
}
