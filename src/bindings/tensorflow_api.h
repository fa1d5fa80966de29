// The part of TensorFlow's C API that Roundel's kernels use, found in the loaded library at run time.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace roundel::bindings::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;
struct ShapeContext;
struct Done;

struct Text {
  const char* data;
  std::size_t size;
};

class Api {
  // Converts to whichever type of function the member has.
  struct Symbol {
    void* address;
    template <typename Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
  };

  Symbol find(const char* name) const {
    void* const address = library_ != nullptr ? ::dlsym(library_, name) : nullptr;
    if (address == nullptr) throw std::runtime_error(std::string("TensorFlow's library has no ") + name);
    return {address};
  }

  void* library_;

 public:
  using Create = void* (*)(Construction*);
  using Destroy = void (*)(void*);

  explicit Api(const std::string& path) : library_(::dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD)) {}

  Status* (*new_status)() = find("TF_NewStatus");
  void (*delete_status)(Status*) = find("TF_DeleteStatus");
  void (*set_status)(Status*, int, const char*) = find("TF_SetStatus");
  int (*code)(const Status*) = find("TF_GetCode");
  const char* (*message)(const Status*) = find("TF_Message");

  OpBuilder* (*new_op)(const char*) = find("TF_NewOpDefinitionBuilder");
  void (*add_attr)(OpBuilder*, const char*) = find("TF_OpDefinitionBuilderAddAttr");
  void (*add_input)(OpBuilder*, const char*) = find("TF_OpDefinitionBuilderAddInput");
  void (*add_output)(OpBuilder*, const char*) = find("TF_OpDefinitionBuilderAddOutput");
  void (*set_stateful)(OpBuilder*, bool) = find("TF_OpDefinitionBuilderSetIsStateful");
  void (*set_shapes)(OpBuilder*, void (*)(ShapeContext*,
                                          Status*)) = find("TF_OpDefinitionBuilderSetShapeInferenceFunction");
  void (*unknown_shapes)(ShapeContext*, Status*) = find("TF_ShapeInferenceContextSetUnknownShape");
  void (*register_op)(OpBuilder*, Status*) = find("TF_RegisterOpDefinition");

  KernelBuilder* (*new_kernel)(const char*, const char*, Create, void (*)(void*, Context*),
                               Destroy) = find("TF_NewKernelBuilder");
  KernelBuilder* (*new_async_kernel)(const char*, const char*, Create, void (*)(void*, Context*, Done*),
                                     Destroy) = find("TF_NewAsyncKernelBuilder");
  void (*register_kernel)(const char*, KernelBuilder*, Status*) = find("TF_RegisterKernelBuilder");
  void (*run_done)(Done*) = find("TF_RunAsyncOpKernelDoneCallback");

  Text (*node_name)(Construction*) = find("TF_OpKernelConstruction_GetName");
  void (*attr_size)(Construction*, const char*, std::int32_t*, std::int32_t*,
                    Status*) = find("TF_OpKernelConstruction_GetAttrSize");
  void (*attr_text)(Construction*, const char*, char*, std::size_t,
                    Status*) = find("TF_OpKernelConstruction_GetAttrString");
  void (*attr_number)(Construction*, const char*, std::int32_t*,
                      Status*) = find("TF_OpKernelConstruction_GetAttrInt32");
  void (*fail_construction)(Construction*, Status*) = find("TF_OpKernelConstruction_Failure");

  int (*input_count)(Context*) = find("TF_NumInputs");
  void (*input)(Context*, int, Tensor**, Status*) = find("TF_GetInput");
  Tensor* (*allocate_output)(Context*, int, int, const std::int64_t*, int, std::size_t,
                             Status*) = find("TF_AllocateOutput");
  Tensor* (*reuse_input)(Context*, const int*, int, int, const std::int64_t*, int, int*,
                         Status*) = find("TF_ForwardInputOrAllocateOutput");
  std::int64_t (*step)(Context*) = find("TF_StepId");
  std::int64_t (*iteration)(Context*) = find("TF_GetIterId");
  void (*fail)(Context*, Status*) = find("TF_OpKernelContext_Failure");

  int (*type)(const Tensor*) = find("TF_TensorType");
  int (*dimensions)(const Tensor*) = find("TF_NumDims");
  std::int64_t (*length)(const Tensor*, int) = find("TF_Dim");
  void* (*data)(const Tensor*) = find("TF_TensorData");
  void (*delete_tensor)(Tensor*) = find("TF_DeleteTensor");
};

}  // namespace roundel::bindings::tf
