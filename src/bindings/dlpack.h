// DLPack's C exchange table, through which a library's tensors are read and made without calling Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

namespace roundel::bindings {

/// DLPackExchangeAPI at major version 1. Each function returns 0, or sets a Python error.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeTable* older;
  void* allocate;
  void* from_object;
  int (*to_object)(void* managed_tensor, void** object);
  /// May be null. The view lasts until Python next runs.
  int (*view_of)(void* object, nanobind::dlpack::dltensor* view);
};

/// The table in a type's `__dlpack_c_exchange_api__`, or null.
inline const ExchangeTable* exchange_table(nanobind::handle capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  while (table != nullptr && table->major != 1) table = table->older;
  return table;
}

}  // namespace roundel::bindings
