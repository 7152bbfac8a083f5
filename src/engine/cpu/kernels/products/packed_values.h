// What the two 16-bit forms of Oᵀ += Vᵀ·Pᵀ share: v is packed in pairs of neighbouring keys, and P is rounded.
//
// The error of that is a share of the terms p·v, and not of their sum. So each value has a magnitude m, each row keeps
// Σ (p·m)², and a row whose output ends up small beside that is computed again in float32. So is one that met NaN,
// infinity or underflow. m is the value's norm with its largest element counted five times, since the errors in one
// channel do not average out as those in many do.
//
// Where many rows would be computed twice, they had better take float32 at once. So the same check is first made of
// small sums of the first values that a row sees. It is only a forecast, but neither answer costs accuracy.
#pragma once

#include "engine/cpu/kernels/products/packed_keys.h"
#include "engine/cpu/kernels/products/policy.h"

namespace headwise::cpu::HEADWISE_ISA {

/// Rows that see fewer keys than this would spend longer on being packed than their products gain.
inline constexpr Index min_packed_keys = 96;

class PackedValues : public ValueProduct<float> {
 public:
  /// Rows whose maximum score is not within ±`max_score` count as inaccurate.
  PackedValues(const PolicyContext<float>& context, const ProductKind& kind, float max_score);

  [[nodiscard]] std::uint64_t accepted_rows(const Panel<float>& panel, Tile<float> scratch) final;
  void load_values(const Source& v, Range tile, Tile<float> scratch) final;
  [[nodiscard]] bool has_finite_values() const final { return is_finite_; }
  void add_values(const Panel<float>& panel, const Visible& visible, Product<float>& product,
                  Prefetcher& prefetcher) override;
  [[nodiscard]] std::uint64_t flag_inaccurate_rows(const Panel<float>& panel, Tile<float> outputs, const float* row_max,
                                                   const float* row_sum) const final;
  [[nodiscard]] float variance(Index row) const final;

 protected:
  static constexpr Index width = panel_width<float>;
  /// Magnitudes and norms count as at least this, so that a row that underflows is flagged.
  static constexpr float min_norm = 0x1p-60F;

  /// How many keys come before this one in the instruction's step.
  [[nodiscard]] Index lead_of(Index key) const { return key & (kind_.step() - 1); }
  [[nodiscard]] const float* magnitudes_from(Index key) const { return magnitudes_ + (key - first_key_); }

  const ProductKind& kind_;
  const QueryBlock<float>& block_;
  Index size_;
  /// Σ (p·m)² on this tile, for the panel at hand. The policy sets it before it calls add_values.
  float* tile_squares_;

 private:
  /// Packs up to a vector's count of values, as Pack::rows does.
  virtual void pack(Tile<float> values, Index count, Tile<float> packed, Index lead, Floats magnitudes) const = 0;

  /// Whether the sample of values from `first` on says that many rows will be flagged.
  [[nodiscard]] bool forecasts_cancellation(Index first, Tile<float> scratch) const;

  const ScannedProblem& problem_;
  float max_score_;
  /// Where the last sample began, and what it said.
  Index sampled_key_ = -1;
  bool sample_cancels_ = false;
  bool is_finite_ = false;
  /// Steps lie on fixed boundaries, wherever the tile begins, so that a row's bits do not depend on its block.
  Index first_key_ = 0;
  PackedKeys values_;
  float* magnitudes_;
  /// Σ (p·m)² for each row of the block, rescaled as the output is.
  float* squares_;
};

}  // namespace headwise::cpu::HEADWISE_ISA
