// A caller's arrays, checked against a network and laid out by sample.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "models/runtime/state.h"

namespace headwise::runtime {

/// One array, as [sample, position, the rest].
struct Column {
  /// 1 unless it is a sequence.
  Index length = 1;
  /// The elements of one sample.
  Index size = 1;
  Ids ids = {};
  /// If it is ragged: where each sample's ids begin, and where the last one's end. The rest of a sample is zeros.
  std::vector<Index> starts = {};
  /// The caller's memory if that is contiguous float32, and otherwise `converted`.
  const float* numbers = nullptr;
  std::vector<float> converted = {};

  /// These three are for ids.
  [[nodiscard]] Index count() const { return starts.empty() ? std::ssize(ids) / size : std::ssize(starts) - 1; }
  /// Without the zeros at the end.
  [[nodiscard]] std::span<const std::int32_t> ids_of(Index sample) const;
  /// With them. Returns the end of the copy.
  std::int32_t* copy_ids(Index sample, Range positions, std::int32_t* destination) const;
};

/// A caller's arrays, and in place of some of them, texts that this model's vocabulary has encoded.
struct Dataset {
  Dataset(Data given = {}) : arrays(std::move(given)) {}

  Data arrays;
  std::map<std::string, const Column*, std::less<>> texts;
};

enum class Labels : std::uint8_t { ignored, required };

struct Samples {
  Samples() = default;
  /// Throws InvalidArgument with the array and the place in it.
  Samples(const State& state, const Dataset& data, Labels wanted, const Context& context = {});

  /// Of the numbers and ids, however they were padded.
  [[nodiscard]] std::string checksum(const Context& context) const;

  Index count = 0;
  /// In the order of the analysis's inputs.
  std::vector<Column> inputs;
  Column labels;
};

/// A node's rows in one sample.
[[nodiscard]] Index rows_of(const State& state, const Samples& samples, NodeId node);

/// The output's shape, with the batch first.
[[nodiscard]] Dims output_shape(const State& state, const Samples& samples);

/// The ids whose zeros hide positions of the output from the loss, if any.
[[nodiscard]] const Column* output_padding(const State& state, const Samples& samples);

}  // namespace headwise::runtime
