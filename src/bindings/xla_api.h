// The layout of XLA's foreign function interface at version 0.1, as far as Roundel's handler reads it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::bindings::xla {

struct Extension;
struct Error;
struct Future;

/// Every record starts so.
struct Head {
  std::size_t size;
  Extension* extension = nullptr;
};

struct Version {
  Head head;
  int major;
  int minor;
};

struct Metadata {
  std::size_t size;
  Version version;
  std::uint32_t traits;
};

struct Extension {
  static constexpr int kAsksForMetadata = 1;

  std::size_t size;
  int type;
  Extension* next;
  Metadata* metadata;
};

struct Buffer {
  Head head;
  int dtype;
  void* data;
  std::int64_t dimensions;
  const std::int64_t* shape;
};

struct Buffers {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Attributes {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct NewError {
  Head head{sizeof(NewError)};
  const char* message;
  int code;
};

struct WithFuture {
  Head head{sizeof(WithFuture)};
  Future* future = nullptr;
};

struct FailFuture {
  Head head{sizeof(FailFuture)};
  Future* future;
  Error* error;
};

struct RunId {
  Head head{sizeof(RunId)};
  void* context;
  std::int64_t id = 0;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Error* (*new_error)(NewError*);
  const void* unused[12];
  Error* (*new_future)(WithFuture*);
  Error* (*complete_future)(WithFuture*);
  Error* (*fail_future)(FailFuture*);
  Error* (*run_id)(RunId*);
};

struct Frame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
  Future* future;
};

}  // namespace roundel::bindings::xla
