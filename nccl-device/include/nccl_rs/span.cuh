// Typed memory that knows its length.
#pragma once

#include <cuda/std/type_traits>

#include "group.cuh"
#include "status.cuh"

namespace nccl_rs {

class DevComm;
template <typename T>
class Span;

namespace detail {
template <typename From, typename To>
using AddsConst = cuda::std::enable_if_t<cuda::std::is_same_v<const From, To>>;

// Where a window lies on the LSA team. NCCL keeps this in GPU memory, which costs a load per use.
struct Mapping {
  char* first;
  uint32_t stride_4g;
  int rank, size;
};
}  // namespace detail

// Elements that this GPU can load and store: a plain buffer, or some rank's part of a window.
//
// Going out of bounds is reported and touches nothing.
template <typename T>
class Slice {
 public:
  template <typename U, typename = detail::AddsConst<U, T>>
  __device__ __forceinline__ Slice(Slice<U> writable)
      : Slice(writable.data_, writable.size_, writable.reporter_) {}

  __device__ __forceinline__ size_t size() const { return size_; }
  // The first element, for access without checks.
  __device__ __forceinline__ T* data() const { return data_; }

  __device__ __forceinline__ T& operator[](size_t index) const {
    bool inside = reporter_.note(index < size_, &detail::Status::bad_index, detail::Fault::SpanBounds, index + 1, size_);
    return *(inside ? data_ + index : nowhere());
  }

  // `count` elements from `start`; none if they do not fit.
  __device__ __forceinline__ Slice sub(size_t start, size_t count) const {
    bool inside = allows(start <= size_ && count <= size_ - start, detail::Fault::SpanBounds, start + count, size_);
    return {inside ? data_ + start : nullptr, inside ? count : 0, reporter_};
  }

  // The same bytes as whole elements of U; none if they are not aligned for it.
  template <typename U>
  __device__ __forceinline__ Slice<U> as() const {
    bool aligned = allows(uintptr_t(data_) % alignof(U) == 0, detail::Fault::Misaligned, alignof(U));
    return {aligned ? reinterpret_cast<U*>(data_) : nullptr,
            aligned ? size_ * sizeof(T) / sizeof(U) : 0, reporter_};
  }

 protected:
  template <typename>
  friend class Slice;
  template <typename>
  friend class Span;
  friend class DevComm;

  __device__ __forceinline__ Slice(T* data, size_t size, detail::Reporter reporter)
      : data_(data), size_(size), reporter_(reporter) {}

  __device__ __forceinline__ bool allows(bool holds, detail::Fault fault, uint64_t wanted = 0,
                                         uint64_t found = 0) const {
    return reporter_.note(holds, &detail::Status::bad_view, fault, wanted, found);
  }

  static __device__ __forceinline__ T* nowhere() {
    alignas(T) static __device__ char sink[sizeof(T)];
    return reinterpret_cast<T*>(sink);
  }

  // Mirrored by `RawSlice` in the `nccl` crate.
  T* data_;
  size_t size_;
  detail::Reporter reporter_;
};

// A range of a window. As a Slice it is this rank's part; it also names the same range on peers.
template <typename T>
class Span : public Slice<T> {
 public:
  template <typename U, typename = detail::AddsConst<U, T>>
  __device__ __forceinline__ Span(Span<U> writable)
      : Span(writable, writable.window_, writable.offset_, writable.team_) {}

  // `count` elements from `start`. If they do not fit, the span is empty and puts with it fail.
  __device__ __forceinline__ Span sub(size_t start, size_t count) const {
    return with(Slice<T>::sub(start, count), offset_ + start * sizeof(T));
  }

  // The elements from `start` on.
  __device__ __forceinline__ Span from(size_t start) const {
    return sub(start, start < this->size_ ? this->size_ - start : 0);
  }

  template <typename U>
  __device__ __forceinline__ Span<U> as() const {
    return with(Slice<T>::template as<U>(), offset_);
  }

  // The size of the LSA team. In a loop up to this, `lsa` needs no check.
  __device__ __forceinline__ int lsa_size() const { return team_.size; }

  // This range on a rank of the LSA team. Any other rank is reported and gets this rank's, which
  // keeps the size the same for all, so that checks of an index need not be repeated for each.
  __device__ __forceinline__ Slice<T> lsa(int rank) const {
    bool member = this->allows(0 <= rank && rank < team_.size, detail::Fault::NoSuchRank, rank, team_.size);
    char* start = nccl::utility::add4G(team_.first + offset_, (member ? rank : team_.rank) * team_.stride_4g);
    return {reinterpret_cast<T*>(start), this->size_, this->reporter_};
  }

  // This range on a rank of any team, which must also belong to the LSA team.
  __device__ __forceinline__ Slice<T> peer(ncclTeam team, int rank) const {
    return lsa(team_.rank + (rank - team.rank) * team.stride);
  }

  // This range on all of a team at once. Only `multimem.*` instructions may use its addresses.
  __device__ __forceinline__ Slice<T> multimem(ncclMultimemHandle team) const {
    bool mapped = this->allows(team.mcBasePtr != nullptr, detail::Fault::NoMultimem);
    return {static_cast<T*>(ncclGetMultimemPointer(window_, offset_, team)), mapped ? this->size_ : 0,
            this->reporter_};
  }

  // For NCCL's own calls.
  __device__ __forceinline__ ncclSymPtr<T> sym_ptr() const { return {window_, offset_}; }

 private:
  template <typename>
  friend class Span;
  friend class DevComm;

  __device__ __forceinline__ Span(Slice<T> local, ncclWindow_t window, size_t offset, detail::Mapping team)
      : Slice<T>(local), window_(window), offset_(offset), team_(team) {}

  template <typename U>
  __device__ __forceinline__ Span<U> with(Slice<U> local, size_t offset) const {
    // A span that came of a failure keeps its null address, by which a put knows it.
    if (this->data_ == nullptr) local.data_ = nullptr;
    return {local, window_, offset, team_};
  }

  // Mirrored by `RawSpan` in the `nccl` crate.
  ncclWindow_t window_;
  size_t offset_;
  detail::Mapping team_;
};

}  // namespace nccl_rs
