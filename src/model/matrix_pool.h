#pragma once

#include <deque>
#include <map>
#include <utility>

#include "core/memory.h"
#include "cpu/training_kernels.h"

namespace headwise::model {

/// Lends matrices. The last one returned is lent first, while it is still in the cache, and only for the same width,
/// so that its padding stays zero. Once a sequence of loans has run, repeating it allocates nothing.
class MatrixPool {
  struct Slot {
    Floats memory;
    Slot** free_list;
    Slot* next = nullptr;
    int holders = 0;
  };

 public:
  /// A matrix that goes back to the pool with its last copy.
  class Loan : public cpu::Matrix {
   public:
    Loan() = default;
    Loan(const Loan& other) : Matrix(other), slot_(other.slot_) {
      if (slot_ != nullptr) ++slot_->holders;
    }
    Loan& operator=(Loan other) {
      std::swap<Matrix>(*this, other);
      std::swap(slot_, other.slot_);
      return *this;
    }
    ~Loan() {
      if (slot_ != nullptr && --slot_->holders == 0) slot_->next = std::exchange(*slot_->free_list, slot_);
    }

    explicit operator bool() const { return slot_ != nullptr; }
    [[nodiscard]] bool is_shared() const { return slot_->holders > 1; }

   private:
    friend class MatrixPool;
    Slot* slot_ = nullptr;
  };

  [[nodiscard]] Loan lend(Index rows, Index most_rows, Index columns) {
    Slot*& free_list = free_lists_[{most_rows, columns}];
    if (free_list == nullptr) {
      bytes_ +=
          static_cast<double>(most_rows) * static_cast<double>(cpu::padded_stride<float>(columns) * sizeof(float));
      check_memory(bytes_, "running the network on sequences of this length");
      free_list = &slots_.emplace_back(Slot{Floats(most_rows * cpu::padded_stride<float>(columns)), &free_list});
    }
    Loan loan;
    loan.slot_ = std::exchange(free_list, free_list->next);
    loan.slot_->holders = 1;
    static_cast<cpu::Matrix&>(loan) = {loan.slot_->memory.data(), rows, columns};
    return loan;
  }

  [[nodiscard]] double bytes() const { return bytes_; }

 private:
  std::map<std::pair<Index, Index>, Slot*> free_lists_;
  std::deque<Slot> slots_;
  double bytes_ = 0;
};

using Loan = MatrixPool::Loan;

}  // namespace headwise::model
