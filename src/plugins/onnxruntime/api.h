// The part of ONNX Runtime's C API that is used here. Its table only ever grows, so each entry keeps its place.
// tests/onnxruntime/check_api.cpp compares all of this with the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headwise::ort {

struct Status;
struct Value;
struct ShapeInfo;
struct KernelInfo;
struct KernelContext;
struct SessionOptions;
struct Domain;
struct Operator;

/// The first with KernelContext_ParallelFor.
inline constexpr std::uint32_t api_version = 17;
inline constexpr int failure = 1, invalid_argument = 2;
inline constexpr int float_type = 1, int64_type = 7, half_type = 10;
inline constexpr int required = 0, optional = 1;

#define HEADWISE_ORT_ENTRIES(ENTRY)                                                                                   \
  ENTRY(0, CreateStatus, Status*(int, const char*))                                                                   \
  ENTRY(26, CreateCustomOpDomain, Status*(const char*, Domain**))                                                     \
  ENTRY(27, CustomOpDomain_Add, Status*(Domain*, const Operator*))                                                    \
  ENTRY(28, AddCustomOpDomain, Status*(SessionOptions*, Domain*))                                                     \
  ENTRY(51, GetTensorMutableData, Status*(const Value*, void**))                                                      \
  ENTRY(61, GetDimensionsCount, Status*(const ShapeInfo*, std::size_t*))                                              \
  ENTRY(62, GetDimensions, Status*(const ShapeInfo*, std::int64_t*, std::size_t))                                     \
  ENTRY(65, GetTensorTypeAndShape, Status*(const Value*, ShapeInfo**))                                                \
  ENTRY(88, KernelContext_GetInputCount, Status*(const KernelContext*, std::size_t*))                                 \
  ENTRY(90, KernelContext_GetInput, Status*(const KernelContext*, std::size_t, const Value**))                        \
  ENTRY(91, KernelContext_GetOutput, Status*(KernelContext*, std::size_t, const std::int64_t*, std::size_t, Value**)) \
  ENTRY(93, ReleaseStatus, void(Status*))                                                                             \
  ENTRY(99, ReleaseTensorTypeAndShapeInfo, void(ShapeInfo*))                                                          \
  ENTRY(163, KernelInfoGetAttributeArray_int64, Status*(const KernelInfo*, const char*, std::int64_t*, std::size_t*)) \
  ENTRY(274, KernelContext_ParallelFor,                                                                               \
        Status*(const KernelContext*, void (*)(void*, std::size_t), std::size_t, std::size_t, void*))

template <class Function>
using Pointer = Function*;

struct Api {
#define HEADWISE_ENTRY(place, name, ...)                                       \
  template <class... Arguments>                                                \
  auto name(Arguments... arguments) const {                                    \
    return reinterpret_cast<Pointer<__VA_ARGS__>>(table[place])(arguments...); \
  }
  HEADWISE_ORT_ENTRIES(HEADWISE_ENTRY)
#undef HEADWISE_ENTRY

  void* const* table;
};

struct ApiBase {
  void* const* (*GetApi)(std::uint32_t version);
};

/// OrtCustomOp, as far as `api_version` has it.
struct Operator {
  std::uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const Operator*);
  const char* (*GetExecutionProviderType)(const Operator*);
  int (*GetInputType)(const Operator*, std::size_t);
  std::size_t (*GetInputTypeCount)(const Operator*);
  int (*GetOutputType)(const Operator*, std::size_t);
  std::size_t (*GetOutputTypeCount)(const Operator*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const Operator*, std::size_t);
  int (*GetOutputCharacteristic)(const Operator*, std::size_t);
  int (*GetInputMemoryType)(const Operator*, std::size_t);
  void* GetVariadicInputMinArity;
  void* GetVariadicInputHomogeneity;
  void* GetVariadicOutputMinArity;
  void* GetVariadicOutputHomogeneity;
  Status* (*CreateKernelV2)(const Operator*, void* const* table, const KernelInfo*, void** kernel);
  Status* (*KernelComputeV2)(void* kernel, KernelContext*);
  void* InferOutputShapeFn;
  int (*GetStartVersion)(const Operator*);
  int (*GetEndVersion)(const Operator*);
};

}  // namespace headwise::ort
