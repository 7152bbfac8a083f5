#pragma once

#include <deque>
#include <map>
#include <utility>

#include "engine/core/buffer.h"
#include "models/layers/kernel_table.h"
#include "models/runtime/memory.h"

namespace headwise::runtime {

/// Hands out matrices. The last one returned goes out first, while it is still in the cache, and only for the same
/// width, so that its padding stays zero. Once a sequence of requests has run, repeating it allocates nothing.
class MatrixPool {
  struct Slot {
    Buffer<float> memory;
    Slot** free_list;
    Slot* next = nullptr;
    int holders = 0;
  };

 public:
  /// A matrix that goes back to the pool with its last copy.
  class PooledMatrix : public layers::Matrix {
   public:
    PooledMatrix() = default;
    PooledMatrix(const PooledMatrix& other) : Matrix(other), slot_(other.slot_) {
      if (slot_ != nullptr) ++slot_->holders;
    }
    PooledMatrix& operator=(PooledMatrix other) {
      std::swap<Matrix>(*this, other);
      std::swap(slot_, other.slot_);
      return *this;
    }
    ~PooledMatrix() {
      if (slot_ != nullptr && --slot_->holders == 0) slot_->next = std::exchange(*slot_->free_list, slot_);
    }

    explicit operator bool() const { return slot_ != nullptr; }
    [[nodiscard]] bool is_shared() const { return slot_->holders > 1; }

   private:
    friend class MatrixPool;
    Slot* slot_ = nullptr;
  };

  /// A matrix of `rows`, in memory for `max_rows`, which any later micro-batch of the same capacity can reuse.
  [[nodiscard]] PooledMatrix acquire(Index rows, Index max_rows, Index columns) {
    Slot*& free_list = free_lists_[{max_rows, columns}];
    if (free_list == nullptr) {
      bytes_ += static_cast<double>(max_rows) * static_cast<double>(cpu::padded_stride<float>(columns) * sizeof(float));
      check_memory(bytes_, "running the network on sequences of this length");
      free_list =
          &slots_.emplace_back(Slot{Buffer<float>::zeros(max_rows * cpu::padded_stride<float>(columns)), &free_list});
    }
    PooledMatrix matrix;
    matrix.slot_ = std::exchange(free_list, free_list->next);
    matrix.slot_->holders = 1;
    static_cast<layers::Matrix&>(matrix) = {matrix.slot_->memory.data(), rows, columns};
    return matrix;
  }

  [[nodiscard]] double bytes() const { return bytes_; }

 private:
  std::map<std::pair<Index, Index>, Slot*> free_lists_;
  std::deque<Slot> slots_;
  double bytes_ = 0;
};

using PooledMatrix = MatrixPool::PooledMatrix;

}  // namespace headwise::runtime
