// The operators of the domain "ai.headwise". docs/onnxruntime.md defines them.
#pragma once

#include "kernel.h"

namespace headwise::ort {

class Attention {
 public:
  static constexpr const char* name = "Attention";
  /// q, k, v, scale; softcap, sinks, key count, four tables, and two thresholds' positions and bounds.
  static constexpr int input_types[] = {float_type, float_type, float_type, float_type, float_type,
                                        float_type, int64_type, float_type, float_type, float_type,
                                        float_type, int64_type, int64_type, int64_type, int64_type};
  static constexpr std::size_t required_inputs = 4;

  Attention(Api api, const KernelInfo* node);
  void compute(Run& run) const;

 private:
  std::vector<Index> q_axes_, k_axes_, v_axes_, output_axes_, heads_, guarded_, zero_if_hidden_;
};

/// A cache with new keys or values written into it.
class Append {
 public:
  static constexpr const char* name = "Append";
  /// The new rows, where each sequence's go, the least length of the result; the cache so far.
  static constexpr int input_types[] = {float_type, int64_type, int64_type, float_type};
  static constexpr std::size_t required_inputs = 3;

  Append(Api /*api*/, const KernelInfo* /*node*/) {}
  static void compute(Run& run);
};

/// For `headwise onnx`, in a private domain. It passes a stock block's output on, and notes how far ours is from it.
/// The note leaves by the side, so the block may lie in any subgraph, even one whose outputs are fixed, as a beam
/// search's are. Notes belong to the process, which the command starts for the one comparison.
class Compare {
 public:
  static constexpr const char* name = "Compare";
  /// The stock output, ours, and the block's number.
  static constexpr int input_types[] = {float_type, float_type, int64_type};
  static constexpr std::size_t required_inputs = 3;

  Compare(Api /*api*/, const KernelInfo* /*node*/) {}
  static void compute(Run& run);
  /// The largest over a block's runs since this was last asked, or -1 if there were none.
  [[nodiscard]] static double take_difference(Index block);
};

}  // namespace headwise::ort
