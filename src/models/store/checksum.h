#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string>

namespace headwise::store {

/// Tells accidents apart, and is no defence against forgery. Model files hold its results, so it must not change.
class Checksum {
 public:
  void add(const void* data, std::size_t bytes) {
    step(bytes);
    for (std::size_t at = 0; at < bytes; at += sizeof sum_) {
      std::uint64_t word = 0;
      std::memcpy(&word, static_cast<const char*>(data) + at, std::min(sizeof word, bytes - at));
      step(word);
    }
  }

  [[nodiscard]] std::string text() const { return std::to_string(sum_); }

 private:
  void step(std::uint64_t word) { sum_ = std::rotl((sum_ ^ word) * 0x9e3779b97f4a7c15U, 29); }

  std::uint64_t sum_ = 0;
};

}  // namespace headwise::store
