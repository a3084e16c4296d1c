// Owned arrays, for one batch and for the life of a cache.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace ssdtable {

template <class T>
struct UninitializedAllocator : std::allocator<T> {
  template <class U>
  struct rebind {
    using other = UninitializedAllocator<U>;
  };
  template <class U, class... Args>
  void construct(U* place, Args&&... args) {
    if constexpr (sizeof...(Args) > 0) std::construct_at(place, std::forward<Args>(args)...);
  }
};

// A vector whose resize() leaves new elements unset.
template <class T>
using Buffer = std::vector<T, UninitializedAllocator<T>>;

// A fixed array of zeros that takes memory only as it is touched. It asks for huge pages,
// because it is read at random.
template <class T>
class Pages {
 public:
  explicit Pages(int64_t size) : size_(size) {
    void* data = mmap(nullptr, bytes(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    madvise(data, bytes(), MADV_HUGEPAGE);
    data_ = static_cast<T*>(data);
  }
  ~Pages() { munmap(data_, bytes()); }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  T& operator[](int64_t i) const { return data_[i]; }
  int64_t size() const { return size_; }

 private:
  size_t bytes() const { return size_ * sizeof(T); }

  T* data_;
  int64_t size_;
};

}  // namespace ssdtable
