#pragma once

#include <cstdint>
#include <memory>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace chroma3d {

// Uninitialized memory, aligned to a cache line, that only ever grows.
// Reusing one saves the page faults of fresh memory, which can cost more than the work done in it.
template <class Plain>
class Buffer {
  public:
    // Room for `count` items. Growing loses the contents.
    Plain* reserve(int64_t count) {
        if (count > capacity_) {
            items_.reset();
            capacity_ = 0;
            const int64_t roomy = count + count / 4;
            items_.reset(static_cast<Plain*>(::operator new(roomy * sizeof(Plain), alignment)));
            capacity_ = roomy;
        }
#ifdef __SANITIZE_ADDRESS__  // the spare room would hide an overrun
        ASAN_POISON_MEMORY_REGION(data(), capacity_ * sizeof(Plain));
        ASAN_UNPOISON_MEMORY_REGION(data(), count * sizeof(Plain));
#endif
        return data();
    }
    Plain* data() const { return items_.get(); }

  private:
    static constexpr std::align_val_t alignment{64};
    struct Free {
        void operator()(Plain* items) const { ::operator delete(items, alignment); }
    };
    std::unique_ptr<Plain, Free> items_;
    int64_t capacity_ = 0;
};

}  // namespace chroma3d
