// With no arguments: parses a network, trains it to rotate sequences, and predicts.
// With a saved model and a text: prints that model's output for the text.
#include <headwise/headwise.h>

#include <algorithm>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr std::string_view source = R"(
network Rotate {
  input: (8,)
  layers:
    Embedding(10, 32)
    PositionalEncoding()
    TransformerEncoder(num_heads=4, ff_dim=64, dropout=0)
    Output(10)
  optimizer: Adam(learning_rate=0.01)
  train { epochs: 4 }
})";

int train_and_predict() {
  constexpr std::int64_t samples = 1000;
  constexpr std::int64_t length = 8;
  std::vector<int> x(samples * length);
  // NOLINTNEXTLINE(bugprone-random-generator-seed): each run should be the same
  std::ranges::generate(x, [random = std::minstd_rand()]() mutable { return static_cast<int>(random() % 10); });
  std::vector<int> y = x;
  for (auto row = y.begin(); row != y.end(); row += length) std::rotate(row, row + length - 1, row + length);

  auto model = headwise::Model::parse(source);
  const headwise::Data data{{"x", {x.data(), {samples, length}}}, {"y", {y.data(), {samples, length}}}};
  model.train(data,
              {.on_epoch = [](const headwise::Epoch& epoch) { std::cout << "loss " << epoch.training.loss << '\n'; }});

  const headwise::Array output = model.predict({{"x", {x.data(), {1, length}}}});
  for (int position = 0; position < length; ++position) {
    const auto scores = output.values.begin() + position * output.shape[2];
    std::cout << x[position] << " -> " << std::max_element(scores, scores + output.shape[2]) - scores << '\n';
  }
  return model.evaluate(data).accuracy > 0.99 ? 0 : 1;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) return train_and_predict();
  std::cout.precision(9);
  for (const float value : headwise::Model::load(arguments[1]).predict_text(arguments[2]).values)
    std::cout << value << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
