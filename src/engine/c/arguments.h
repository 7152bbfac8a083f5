// The C API's structs as the C++ API's. A wrong one throws InvalidArgument, which names it.
#pragma once

#pragma GCC visibility push(default)
#include "headwise/c_api.h"
#pragma GCC visibility pop
#include "headwise/varlen.h"

namespace headwise::c {

struct Inputs {
  TensorView q, k;
  std::optional<TensorView> v;
  std::optional<Sequences> sequences;
  Options options;
  Rows rows;
  std::optional<TensorView> key_rows;
};

[[nodiscard]] MutableTensorView to_view(const headwise_tensor* given, std::string_view name);
[[nodiscard]] Inputs to_inputs(const headwise_call* given);
[[nodiscard]] Outputs to_outputs(const headwise_outputs* given);
[[nodiscard]] Upstream to_upstream(const headwise_upstream* given);
[[nodiscard]] Gradients to_gradients(const headwise_gradients* given);

/// A Context, with the executor that it refers to.
class LentThreads final : Executor {
 public:
  explicit LentThreads(const headwise_context* given);

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  [[nodiscard]] int threads() const override { return context_.threads; }
  void run(int workers, Work work, void* argument) override { given_.run(given_.user, workers, work, argument); }

  headwise_context given_{};
  Context context_;
};

}  // namespace headwise::c
