#include "engine/attention/validate.h"

#include "engine/core/element.h"
#include "engine/core/fail.h"
#include "engine/core/views.h"

namespace headwise {
namespace {

void refuse_dense_options(const Options& options) {
  const char* name = nullptr;
  if (options.offset || options.offsets) name = "offset";
  if (options.segments) name = "segments";
  if (options.bias) name = "bias";
  if (options.mask) name = "mask";
  if (name != nullptr) {
    fail(name, " is not an option of varlen_attention, where each sequence has its own keys and ends at the last");
  }
}

void check_keys(std::string_view name, const TensorView& view, const TensorView& q, bool is_paged) {
  check_floating_or_quantized(name, view);
  if (view.shape.rank() != (is_paged ? 4 : 3)) {
    fail(name, " has shape ", view.shape, "; expected ",
         is_paged ? "[pages, page length, key heads, size], since there is a block_table"
                  : "[tokens, key heads, size], or pages with a block_table");
  }
  check_head_size(name, view);
  const Index heads = view.shape[-2];
  if (heads != q.shape[1] && (heads == 0 || q.shape[1] % heads != 0)) {
    fail(name, " has shape ", view.shape, ", so ", heads, " heads; expected a divisor of q's ", q.shape[1]);
  }
}

Index integer_at(const TensorView& integers, Index index) {
  return read_integer(slice_address(integers, integers.shape.rank(), index), integers.dtype);
}

/// Calls `visit(sequence, its tokens)`.
template <class Visit>
void read_starts(std::string_view name, const TensorView& starts, std::string_view owner, Index tokens,
                 const Visit& visit) {
  Index before = integer_at(starts, 0);
  if (before != 0) fail(name, " begins with ", before, "; expected 0");
  for (Index index = 1; index < starts.shape[0]; ++index) {
    const Index start = integer_at(starts, index);
    if (start < before) fail(name, " falls from ", before, " to ", start, " at entry ", index, "; it must never fall");
    visit(index - 1, Range{before, start});
    before = start;
  }
  if (before != tokens) fail(name, " ends with ", before, "; expected ", tokens, ", the tokens in ", owner);
}

void check_list(std::string_view name, const TensorView& view, Index count, std::string_view meaning) {
  check_integers(name, view);
  if (view.shape != Dims{count}) fail(name, " has shape ", view.shape, "; expected [", count, "]: ", meaning);
}

Index key_length(const TensorView& lengths, Index sequence, Index max_keys, std::string_view limit) {
  const Index length = integer_at(lengths, sequence);
  if (length < 0 || length > max_keys) {
    fail("key_lengths holds ", length, " for sequence ", sequence, "; expected 0 to ", max_keys, ", ", limit);
  }
  return length;
}

/// [..., rows, heads, size] as [sequences, heads, rows, size], where every sequence sees the first page's rows.
TensorView as_batch(const TensorView& view, Index sequences) {
  const Index rows = view.shape[0] == 0 ? 0 : view.shape[-3];
  return {view.data,
          view.dtype,
          {sequences, view.shape[-2], rows, view.shape[-1]},
          {0, view.strides[-2], view.strides[-3], view.strides[-1]}};
}

}  // namespace

RaggedCall::RaggedCall(const TensorView& q, const TensorView& k, const TensorView& v, const Sequences& sequences,
                       const Options& options) {
  q_shape_ = q.shape, k_shape_ = k.shape, v_shape_ = v.shape;
  refuse_dense_options(options);
  check_floating("q", q);
  if (q.shape.rank() != 3) fail("q has shape ", q.shape, "; expected [tokens, heads, size]");
  check_head_size("q", q);
  check_keys("k", k, q, sequences.block_table.has_value());
  check_keys("v", v, q, sequences.block_table.has_value());
  check_same_head_size(k, q);
  if (leading(v.shape, 2) != leading(k.shape, 2)) {
    fail("v has shape ", v.shape, "; expected it to begin with ", leading(k.shape, 2), ", as k does");
  }

  const TensorView& starts = sequences.query_starts;
  check_integers("query_starts", starts);
  if (starts.shape.rank() != 1 || starts.shape[0] < 1 || starts.shape[0] > max_length) {
    fail("query_starts has shape ", starts.shape, "; expected a list with one more entry than there are sequences");
  }
  const Index count = starts.shape[0] - 1;
  if (options.key_lengths) check_list("key_lengths", *options.key_lengths, count, "one for each sequence");

  Options common = options;
  common.key_lengths.reset();
  common.offset = 0;
  const TensorView values = as_batch(v, count);
  problem_.whole = Call(as_batch(q, count), as_batch(k, count), &values, common).problem();
  problem_.seed = options.seed.value_or(0);
  output_shape_ = {q.shape[0], q.shape[1], v.shape[-1]};
  if (options.sinks) sinks_shape_ = options.sinks->shape;

  problem_.sequences.resize(count);
  read_starts("query_starts", starts, "q", q.shape[0],
              [&](Index index, Range tokens) { problem_.sequences[index].queries = tokens; });
  if (!sequences.block_table) {
    place_keys_in_rows(sequences, options);
    return;
  }
  if (sequences.key_starts) fail("both key_starts and block_table are set; expected at most one of them");
  no_gradients_ = "block_table was given, but a call on pages has no gradients";
  const auto page_stride = [](const TensorView& view) {
    return element_count(view.shape) == 0 ? 0 : view.strides[0] * size_of(view.dtype);
  };
  problem_.whole.paging = {
      .length = larger(k.shape[1], 1), .key_stride = page_stride(k), .value_stride = page_stride(v)};
  place_keys_in_pages(*sequences.block_table, options);
}

void RaggedCall::place_keys_in_rows(const Sequences& sequences, const Options& options) {
  if (sequences.key_starts) {
    check_list("key_starts", *sequences.key_starts, problem_.count() + 1, "as many entries as query_starts has");
  }
  read_starts(sequences.key_starts ? "key_starts" : "query_starts, which stands in for key_starts,",
              sequences.key_starts.value_or(sequences.query_starts), "k", k_shape_[0], [&](Index index, Range tokens) {
                problem_.sequences[index].keys = tokens;
                problem_.sequences[index].keys_end = tokens.end;
              });
  for (Index index = 0; options.key_lengths && index < problem_.count(); ++index) {
    Range& keys = problem_.sequences[index].keys;
    keys.end = keys.begin + key_length(*options.key_lengths, index, keys.size(), "the keys between its starts");
  }
}

void RaggedCall::place_keys_in_pages(const TensorView& block_table, const Options& options) {
  check_integers("block_table", block_table);
  if (block_table.shape.rank() != 2 || block_table.shape[0] != problem_.count()) {
    fail("block_table has shape ", block_table.shape, "; expected [", problem_.count(),
         ", pages]: a row for each sequence");
  }
  if (!options.key_lengths) fail("block_table needs key_lengths, the number of keys in each sequence");
  const Index width = block_table.shape[1];
  const Index room = smaller(smaller(width, max_length) * smaller(k_shape_[1], max_length), max_length);
  for (Index index = 0; index < problem_.count(); ++index) {
    RaggedProblem::Sequence& sequence = problem_.sequences[index];
    sequence.keys = {0, key_length(*options.key_lengths, index, room, "what a row of block_table has room for")};
    sequence.first_page = std::ssize(problem_.pages);
    for (Index entry = 0; entry * k_shape_[1] < sequence.keys.end; ++entry) {
      const Index page = integer_at(block_table, index * width + entry);
      if (page < 0 || page >= k_shape_[0]) {
        fail("block_table holds ", page, " at [", index, ", ", entry, "]; expected the index of one of the ",
             k_shape_[0], " pages");
      }
      problem_.pages.push_back(page);
    }
  }
}

Operand RaggedCall::result_operand(const TensorView& view, int inner_axes) const {
  return make_operand(transposed(view, 0, 1), 1, inner_axes);
}

}  // namespace headwise
