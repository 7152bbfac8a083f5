// Compiles only if what the plug-in declares agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "plugins/onnxruntime/api.h"

namespace headwise::ort {
namespace {

/// What the calling convention sees of a type.
template <class T>
using Passed = std::conditional_t<std::is_pointer_v<T>, void*, std::conditional_t<std::is_enum_v<T>, int, T>>;

template <class Result, class... Arguments>
auto convention(Result (*)(Arguments...)) -> Passed<Result> (*)(Passed<Arguments>...);

template <class Ours, class Theirs>
constexpr bool agree = std::is_same_v<decltype(convention(Ours{})), decltype(convention(Theirs{}))>;

#define HEADWISE_ENTRY(place, name, ...)                             \
  static_assert(offsetof(OrtApi, name) == (place) * sizeof(void*) && \
                agree<Pointer<__VA_ARGS__>, decltype(OrtApi::name)>);
HEADWISE_ORT_ENTRIES(HEADWISE_ENTRY)

#define HEADWISE_FIELD(name)                                               \
  static_assert(offsetof(Operator, name) == offsetof(OrtCustomOp, name) && \
                agree<decltype(Operator::name), decltype(OrtCustomOp::name)>)
HEADWISE_FIELD(GetName);
HEADWISE_FIELD(GetExecutionProviderType);
HEADWISE_FIELD(GetInputType);
HEADWISE_FIELD(GetInputTypeCount);
HEADWISE_FIELD(GetOutputType);
HEADWISE_FIELD(GetOutputTypeCount);
HEADWISE_FIELD(KernelDestroy);
HEADWISE_FIELD(GetInputCharacteristic);
HEADWISE_FIELD(GetOutputCharacteristic);
HEADWISE_FIELD(GetInputMemoryType);
HEADWISE_FIELD(CreateKernelV2);
HEADWISE_FIELD(KernelComputeV2);
HEADWISE_FIELD(GetStartVersion);
HEADWISE_FIELD(GetEndVersion);

static_assert(sizeof(Operator) == offsetof(OrtCustomOp, GetMayInplace));
static_assert(offsetof(OrtApiBase, GetApi) == 0 && agree<decltype(ApiBase::GetApi), decltype(OrtApiBase::GetApi)>);
static_assert(api_version <= ORT_API_VERSION && failure == ORT_FAIL && invalid_argument == ORT_INVALID_ARGUMENT);
static_assert(float_type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && int64_type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
static_assert(half_type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16);
static_assert(required == INPUT_OUTPUT_REQUIRED && optional == INPUT_OUTPUT_OPTIONAL && OrtMemTypeDefault == 0);

}  // namespace
}  // namespace headwise::ort
