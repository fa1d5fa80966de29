// Where packed rows are kept: pages of memory, or a file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <system_error>

namespace roundel::data {

/// Memory straight from the kernel. It grows without copying, goes back the moment it is released, and asks
/// for huge pages, without which a random gather misses the TLB on every row.
class Pages {
 public:
  Pages() = default;
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { release(); }

  std::byte* data() const { return data_; }

  /// Keeps the contents, but may move them.
  void reserve(std::size_t bytes);
  void release();

 private:
  std::byte* data_ = nullptr;
  std::size_t capacity_ = 0;
};

/// Gives the kernel what malloc has kept of freed memory.
void trim_heap();

/// Has malloc keep up to 256 MiB of freed memory, in blocks of up to 32 MiB. It cannot be undone.
void keep_freed_memory();

/// Names the file.
struct SpillError : std::system_error {
  using std::system_error::system_error;
};

class SpillFile {
 public:
  /// Owns `descriptor`, which is an empty file.
  SpillFile(int descriptor, std::string name);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  void append(std::span<const std::byte> bytes);

  /// Safe on any thread.
  void read(std::uint64_t offset, std::span<std::byte> into) const;

  /// Asks the disk to start on bytes that will be read soon.
  void expect(std::uint64_t offset, std::size_t bytes) const;

 private:
  int descriptor_;
  std::string name_;
  std::uint64_t size_ = 0;
};

}  // namespace roundel::data
