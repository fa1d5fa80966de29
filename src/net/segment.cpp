#include "net/segment.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace roundel::net {

Fd create_segment(std::size_t size) {
  Fd segment([] { return ::memfd_create("roundel", MFD_CLOEXEC); });
  if (!segment || ::ftruncate(segment.get(), static_cast<off_t>(size)) != 0)
    throw_errno("create shared memory");
  return segment;
}

std::size_t segment_size(const Fd& segment) {
  struct stat status{};
  if (::fstat(segment.get(), &status) != 0) throw_errno("measure shared memory");
  return static_cast<std::size_t>(status.st_size);
}

Mapping::Mapping(const Fd& segment, std::size_t offset, std::size_t size, bool twice)
    : length_(twice ? 2 * size : size), forks_(fork_count()) {
  void* const range = ::mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (range == MAP_FAILED) throw_errno("reserve address space");
  data_ = static_cast<std::byte*>(range);
  for (std::size_t at = 0; at < length_; at += size) {
    if (::mmap(data_ + at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, segment.get(),
               static_cast<off_t>(offset)) == MAP_FAILED) {
      ::munmap(data_, length_);
      throw_errno("map shared memory");
    }
  }
  ::madvise(data_, length_, MADV_DONTFORK);
}

Mapping::~Mapping() {
  if (forks_ == fork_count()) ::munmap(data_, length_);
}

}  // namespace roundel::net
