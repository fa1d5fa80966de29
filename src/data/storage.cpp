#include "data/storage.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <utility>

namespace roundel::data {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kGranule = std::size_t{64} << 10;

/// Repeats `transfer(done)`, a pread or pwrite, until it has moved `bytes`.
template <typename Transfer>
void transfer_all(std::size_t bytes, const char* verb, const std::string& name, const Transfer& transfer) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t moved = transfer(done);
    if (moved > 0) {
      done += static_cast<std::size_t>(moved);
    } else if (moved == 0 || errno != EINTR) {
      const int code = moved == 0 ? EIO : errno;
      throw SpillError(code, std::generic_category(), verb + name);
    }
  }
}

}  // namespace

void Pages::reserve(std::size_t bytes) {
  if (bytes <= capacity_ && data_ != nullptr) return;
  const std::size_t wanted = std::max({bytes, capacity_ + capacity_ / 4, kGranule});
  const std::size_t unit = wanted >= 4 * kHugePage ? kHugePage : kGranule;
  const std::size_t capacity = (wanted + unit - 1) / unit * unit;
  void* pages = data_ == nullptr
                    ? mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                    : mremap(data_, capacity_, capacity, MREMAP_MAYMOVE);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  if (capacity >= kHugePage) madvise(pages, capacity, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(pages);
  capacity_ = capacity;
}

void Pages::release() {
  if (data_ != nullptr) munmap(data_, capacity_);
  data_ = nullptr;
  capacity_ = 0;
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// NOLINTBEGIN(concurrency-mt-unsafe): glibc takes its lock.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // The most that glibc allows.
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
}
// NOLINTEND(concurrency-mt-unsafe)

SpillFile::SpillFile(int descriptor, std::string name) : descriptor_(descriptor), name_(std::move(name)) {}

SpillFile::~SpillFile() { close(descriptor_); }

void SpillFile::append(std::span<const std::byte> bytes) {
  transfer_all(bytes.size(), "cannot write ", name_, [&](std::size_t done) {
    return pwrite(descriptor_, bytes.data() + done, bytes.size() - done, static_cast<off_t>(size_ + done));
  });
  size_ += bytes.size();
}

void SpillFile::read(std::uint64_t offset, std::span<std::byte> into) const {
  transfer_all(into.size(), "cannot read ", name_, [&](std::size_t done) {
    return pread(descriptor_, into.data() + done, into.size() - done, static_cast<off_t>(offset + done));
  });
}

void SpillFile::expect(std::uint64_t offset, std::size_t bytes) const {
  posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
}

}  // namespace roundel::data
