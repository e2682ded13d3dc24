// The layout of the tensor at the start of a DLPack capsule, which that standard fixes. Its own
// header comes only with TensorFlow, which a build for JAX does not have.
#pragma once

#include <cstdint>

namespace kf {

constexpr int kDLCUDA = 2;
constexpr int kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4;

struct DLDevice {
  int32_t device_type, device_id;
};

struct DLTensor {
  void* data;
  DLDevice device;
  int32_t ndim;
  struct {
    uint8_t code, bits;
    uint16_t lanes;
  } dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

}  // namespace kf
