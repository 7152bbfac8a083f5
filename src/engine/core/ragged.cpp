#include "engine/core/ragged.h"

namespace headwise {
namespace {

Operand from_row(Operand operand, Range rows) {
  if (!rows.empty()) operand.data += rows.begin * operand.row_stride;
  return operand;
}

}  // namespace

Problem RaggedProblem::problem_of(Index sequence) const {
  const Sequence& own = sequences[sequence];
  Problem problem = whole;
  problem.batch = problem.batch_shape[0] = 1;
  problem.rows = problem.queries = own.queries.size();
  problem.keys = own.keys.size();
  problem.offset = problem.keys - problem.queries;
  problem.q = from_row(whole.q, own.queries);
  problem.k = from_row(whole.k, own.keys);
  problem.v = from_row(whole.v, own.keys);
  if (whole.paging.length > 0 && problem.keys > 0) problem.paging.pages = &pages[own.first_page];
  problem.alibi.data = whole.address(whole.alibi, sequence);
  problem.sinks.data = whole.address(whole.sinks, sequence);
  problem.dropout.seed = mix_bits(seed + (static_cast<std::uint64_t>(sequence) << 32U));
  return problem;
}

Operand RaggedProblem::queries_of(Operand operand, Index sequence) const {
  return from_row(operand, sequences[sequence].queries);
}

}  // namespace headwise
