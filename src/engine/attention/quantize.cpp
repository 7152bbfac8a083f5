#include "headwise/quantize.h"

#include "engine/attention/validate_memory.h"
#include "engine/core/fail.h"
#include "engine/core/formats.h"
#include "engine/core/views.h"
#include "engine/cpu/tensor_ops.h"

namespace headwise {
namespace {

void check_blocks(const TensorView& blocks) {
  if (!is_quantized(blocks.dtype)) fail<InvalidType>("blocks has type ", blocks.dtype, "; expected ", format_names());
  check_floating_or_quantized("blocks", blocks);
}

}  // namespace

void quantize(const TensorView& numbers, const MutableTensorView& blocks, const Context& context) {
  check_floating("numbers", numbers);
  check_blocks(blocks);
  check_shape("blocks", blocks, numbers.shape);
  CallMemory().reads("numbers", numbers).writes("blocks", blocks);
  Team team(context);
  cpu::copy_to(blocks, numbers, team);
}

void dequantize(const TensorView& blocks, const MutableTensorView& numbers, const Context& context) {
  check_blocks(blocks);
  check_result("numbers", numbers, blocks.shape);
  CallMemory().reads("blocks", blocks).writes("numbers", numbers);
  Team team(context);
  cpu::copy_to(numbers, blocks, team);
}

}  // namespace headwise
