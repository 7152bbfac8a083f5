#include <algorithm>
#include <cstdio>

#include "engine/attention/run.h"
#include "engine/c/arguments.h"
#include "engine/core/fail.h"
#include "headwise/quantize.h"

namespace headwise::c {
namespace {

/// Of a fixed size, so that a lack of memory can be reported too.
thread_local char message[1024];

headwise_status failed(headwise_status status, const char* why) {
  (void)std::snprintf(message, sizeof message, "%s", why);
  return status;
}

/// Runs `action`, and turns any exception into a status and this thread's message.
template <class Action>
headwise_status status_of(const Action& action) noexcept {
  try {
    action();
  } catch (const InvalidType& error) {
    return failed(HEADWISE_INVALID_TYPE, error.what());
  } catch (const InvalidArgument& error) {
    return failed(HEADWISE_INVALID_ARGUMENT, error.what());
  } catch (const Cancelled& error) {
    return failed(HEADWISE_CANCELLED, error.what());
  } catch (const std::bad_alloc&) {
    return failed(HEADWISE_OUT_OF_MEMORY, "there is not enough memory for this call");
  } catch (const std::exception& error) {
    return failed(HEADWISE_FAILED, error.what());
  }
  message[0] = '\0';
  return HEADWISE_OK;
}

/// Calls `action` with the kind of checked call that the inputs describe.
template <class Action>
void with_call(const Inputs& inputs, const Action& action) {
  if (inputs.sequences && inputs.v) {
    action(RaggedCall(inputs.q, inputs.k, *inputs.v, *inputs.sequences, inputs.options));
  } else if (inputs.key_rows && inputs.v) {
    action(GatheredCall(inputs.q, inputs.k, *inputs.v, *inputs.key_rows, inputs.options));
  } else {
    action(Call(inputs.q, inputs.k, inputs.v ? &*inputs.v : nullptr, inputs.options, inputs.rows));
  }
}

CallMemory memory_of(const Inputs& inputs) {
  CallMemory memory;
  memory.reads(inputs.q, inputs.k, inputs.v ? &*inputs.v : nullptr, inputs.options).reads("key_rows", inputs.key_rows);
  if (inputs.sequences) memory.reads(*inputs.sequences);
  return memory;
}

}  // namespace
}  // namespace headwise::c

using namespace headwise;

int32_t headwise_api_version() { return HEADWISE_C_API_VERSION; }

const char* headwise_version() { return HEADWISE_VERSION; }

const char* headwise_error_message() { return c::message; }

headwise_status headwise_output_shape(const headwise_call* call, int32_t* rank, int64_t shape[HEADWISE_MAX_RANK]) {
  return c::status_of([&] {
    if (rank == nullptr || shape == nullptr) fail(rank == nullptr ? "rank" : "shape", " is NULL");
    c::with_call(c::to_inputs(call), [&](const CheckedCall& checked) {
      *rank = checked.output_shape().rank();
      std::ranges::copy(checked.output_shape(), shape);
    });
  });
}

headwise_status headwise_forward(const headwise_call* call, const headwise_outputs* outputs,
                                 const headwise_context* context) {
  return c::status_of([&] {
    const c::LentThreads threads(context);
    const c::Inputs inputs = c::to_inputs(call);
    const Outputs results = c::to_outputs(outputs);
    c::memory_of(inputs).writes(results);
    c::with_call(inputs, [&](const auto& checked) { run_forward(checked, results, threads.context()); });
  });
}

headwise_status headwise_backward(const headwise_call* call, const headwise_upstream* upstream,
                                  const headwise_gradients* gradients, const headwise_context* context) {
  return c::status_of([&] {
    const c::LentThreads threads(context);
    const Upstream given = c::to_upstream(upstream);
    const Gradients wanted = c::to_gradients(gradients);
    const c::Inputs inputs = c::to_inputs(call);
    c::memory_of(inputs).reads(given).writes(wanted);
    c::with_call(inputs, [&](const auto& checked) { run_backward(checked, given, wanted, threads.context()); });
  });
}

headwise_status headwise_quantize(const headwise_tensor* numbers, const headwise_tensor* blocks,
                                  const headwise_context* context) {
  return c::status_of([&] {
    quantize(c::to_view(numbers, "numbers"), c::to_view(blocks, "blocks"), c::LentThreads(context).context());
  });
}

headwise_status headwise_dequantize(const headwise_tensor* blocks, const headwise_tensor* numbers,
                                    const headwise_context* context) {
  return c::status_of([&] {
    dequantize(c::to_view(blocks, "blocks"), c::to_view(numbers, "numbers"), c::LentThreads(context).context());
  });
}
