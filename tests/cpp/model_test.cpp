#include "headwise/model.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "engine/layer/random.h"
#include "engine/platform/platform.h"
#include "headwise/error.h"

namespace {

std::atomic<std::int64_t> allocations = 0;

}  // namespace

// The sanitizers have their own.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes + 1)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }
#endif

namespace headwise {
namespace {

/// Every operation, at widths that fill no vector.
std::string network(Index inner_width, Index batch_size) {
  return R"(network N { input: (None,) layers:
    Embedding(13, 18, true) PositionalEncoding(2000, "learnable") TransformerEncoder(3, )" +
         std::to_string(inner_width) + R"(, 0.1, activation="gelu") TransformerDecoder(2, 5, 0.1, norm_first=true)
    MultiHeadAttention(6, 2, 5, rope=true, num_kv_heads=2, window=9) PositionalEncoding() Activation("softmax")
    GlobalMaxPooling1D() Flatten() Dense(7, "tanh") Output(13)
    train { gradient_clip: 1, batch_size: )" +
         std::to_string(batch_size) + " } }";
}

class Tokens {
 public:
  Tokens(Index samples, Index length) : samples_(samples), length_(length), ids_(samples * (2 * length + 1)) {
    Random random(1);
    for (std::int32_t& id : ids_) id = static_cast<std::int32_t>(random.below(13));
  }

  [[nodiscard]] Data data() const {
    const auto columns = [&](Index first) {
      return TensorView(&ids_[first], {samples_, length_}, {2 * length_ + 1, 1});
    };
    return {
        {"x", columns(0)}, {"target", columns(length_)}, {"y", {&ids_[2 * length_], {samples_}, {2 * length_ + 1}}}};
  }

 private:
  Index samples_, length_;
  std::vector<std::int32_t> ids_;
};

TEST(Model, AWarmStepAllocatesNothing) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "allocations are not counted under a sanitizer";
#endif
  for (const auto& [batch, length] : {std::pair<Index, Index>{16, 40}, {1, 900}}) {
    const Tokens tokens(8 * batch - batch / 2, length);
    Model model = Model::parse(network(33, batch));
    std::vector<std::int64_t> counts;
    counts.reserve(8);
    model.train(tokens.data(), {.epochs = 1, .on_step = [&](const Step&) { counts.push_back(allocations); }},
                {.threads = 1});
    EXPECT_GT(counts[0], 0);
    EXPECT_EQ(counts[7], counts[1]);
  }
}

TEST(ModelThreads, GiveTheSameBitsByPartsAndByOperations) {
  for (const auto& [inner_width, batch] : {std::pair<Index, Index>{33, 24}, {3001, 5}}) {
    const Tokens tokens(2 * batch + 1, 30);
    std::vector<float> first;
    for (const int threads : {1, 2, 5}) {
      Model model = Model::parse(network(inner_width, batch));
      model.train(tokens.data(), {.epochs = 1}, {.threads = threads});
      const std::vector<float> output = model.predict(tokens.data(), {.threads = threads}).values;
      if (threads == 1) first = output;
      EXPECT_EQ(output, first) << threads;
    }
  }
}

// With SGD at a rate of 1, a step's change is the gradient. This runs on every instruction set.
TEST(Model, GradientsMatchFiniteDifferences) {
  Model model = Model::parse(R"(network N { input: (None,) layers: Embedding(13, 18, true) PositionalEncoding()
    TransformerEncoder(3, 270, 0, activation="gelu") TransformerDecoder(2, 5, 0, activation="swish", norm_first=true)
    GlobalAveragePooling1D() Dense(51, "sigmoid") Output(13) optimizer: SGD(1) })");
  const Tokens tokens(12, 30);
  std::map<std::string, Array> before;
  std::map<std::string, Array> after;
  for (const std::string& name : model.weight_names()) before[name] = model.weight(name);
  model.train(tokens.data(), {.epochs = 1});
  const auto set = [&](const std::string& name, const Array& array) {
    model.set_weight(name, {array.values.data(), array.shape});
  };
  for (const auto& [name, weight] : before) {
    after[name] = model.weight(name);
    set(name, weight);
  }
  for (const auto& [name, weight] : before) {
    double squares = 0;
    for (std::size_t i = 0; i < weight.values.size(); ++i)
      squares += std::pow(weight.values[i] - after[name].values[i], 2);
    const double norm = std::sqrt(squares);
    if (name.ends_with("key_bias")) continue;  // A softmax ignores it.
    const auto loss_at = [&](double distance) {
      Array moved = weight;
      for (std::size_t i = 0; i < moved.values.size(); ++i)
        moved.values[i] += static_cast<float>(distance / norm * (weight.values[i] - after[name].values[i]));
      set(name, moved);
      return model.evaluate(tokens.data()).loss;
    };
    EXPECT_NEAR((loss_at(0.02) - loss_at(-0.02)) / 0.04, norm, 0.01 * norm + 2e-5) << name;
    set(name, weight);
  }
}

TEST(Model, ASavedOneComesBackAndACutOneIsRefused) {
  const std::filesystem::path path = testing::TempDir() + "headwise_" + std::to_string(platform::process_id());
  const Tokens tokens(3, 4);
  Model model = Model::parse(network(8, 2));
  model.train(tokens.data(), {.epochs = 2, .checkpoint = path});
  EXPECT_EQ(Model::load(path).predict(tokens.data()).values, model.predict(tokens.data()).values);
  EXPECT_EQ(Model::load(path).history().size(), 2U);
  for (auto size = std::filesystem::file_size(path); size > 0;) {
    std::filesystem::resize_file(path, size /= 2);
    EXPECT_THROW((void)Model::load(path), InvalidArgument) << size;
  }
  std::filesystem::remove(path);
  EXPECT_THROW((void)Model::load(path), std::filesystem::filesystem_error);
}

TEST(Model, APathOutsideAsciiIsSavedOverAndNamedInErrors) {
  namespace fs = std::filesystem;
  const fs::path folder = fs::temp_directory_path() / u8"модели 模型 😀" / std::to_string(platform::process_id());
  const fs::path path = folder / u8"știință.safetensors";
  fs::create_directories(folder);
  Model::parse(network(8, 2)).save(path);
  const Model second = Model::parse(network(16, 2));
  second.save(path);
  EXPECT_EQ(Model::load(path).weight("output_1.0.weight").values, second.weight("output_1.0.weight").values);
  EXPECT_EQ(std::vector<fs::path>(fs::directory_iterator(folder), {}), std::vector{path});
  fs::resize_file(path, 20);
  try {
    (void)Model::load(path);
    ADD_FAILURE();
  } catch (const InvalidArgument& error) {
    EXPECT_NE(std::string_view(error.what()).find("știință.safetensors is damaged"), std::string_view::npos);
  }
  fs::remove_all(folder);
  try {
    second.save(path);
    ADD_FAILURE();
  } catch (const fs::filesystem_error& error) {
    EXPECT_EQ(error.code(), std::errc::no_such_file_or_directory);
  }
}

TEST(Model, CancellingLeavesTheLastStepsWeights) {
  const Tokens tokens(64, 20);
  Model model = Model::parse(network(8, 16));
  std::atomic<bool> cancel = false;
  Array last;
  const auto stop = [&](const Step&) {
    last = model.weight("output_1.0.weight");
    cancel = true;
  };
  EXPECT_THROW(model.train(tokens.data(), {.on_step = stop}, {.cancel = &cancel}), Cancelled);
  EXPECT_EQ(model.weight("output_1.0.weight").values, last.values);
}

}  // namespace
}  // namespace headwise
