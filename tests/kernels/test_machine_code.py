"""The reader of machine code finds each kind of fault, in small kernels that have one."""

import re
import shutil
import subprocess

import machine_code
import pytest

SOURCE = """
#include <cuda_awbarrier_primitives.h>
#include <mma.h>

using namespace nvcuda::wmma;
struct Ampere;
struct Hopper;

__device__ void multiply(const half* x, float* out) {
  fragment<matrix_a, 16, 16, 16, half, row_major> a;
  fragment<matrix_b, 16, 16, 16, half, col_major> b;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  load_matrix_sync(a, x, 16), load_matrix_sync(b, x, 16);
  mma_sync(sum, a, b, sum);
  store_matrix_sync(out, sum, 16, mem_row_major);
}

// Before sm_90 this wait is a trap, and the compiler drops what follows.
template <class Cores> __global__ void convolution_kernel(const half* x, float* out) {
  __shared__ __mbarrier_t barrier;
  while (!__mbarrier_test_wait_parity(&barrier, 0)) continue;
  multiply(x, out);
}
template <class Cores> __global__ void wgrad_kernel(const half* x, float* out) { multiply(x, out); }

template <class T> __global__ void wide_sum(const T* x, int count, volatile int* flag, T* out) {
  double sum = 0;
  for (int i = 0; i < count; ++i) {
    while (!*flag) continue;
    sum += x[i];
  }
  *out = sum;
}
template <class T> __global__ void wide_total(const T* x, int count, T* out) {
  double total = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    T sum = 0;
#pragma unroll 1
    for (int j = 0; j < count; ++j) sum += x[i * count + j];
    total += sum;
  }
  *out = total;
}

void* kernels[] = {(void*)convolution_kernel<Ampere>, (void*)convolution_kernel<Hopper>,
                   (void*)wgrad_kernel<Ampere>, (void*)wide_sum<float>, (void*)wide_sum<double>,
                   (void*)wide_total<float>};
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_each_kind_of_fault(tmp_path):
    (tmp_path / "kernels.cu").write_text(SOURCE)
    subprocess.run(["nvcc", "-arch=sm_80", "-c", "kernels.cu"], cwd=tmp_path, check=True)
    counts, faults = machine_code.read(tmp_path / "kernels.o")
    assert counts == {80: 6}
    assert sorted(re.sub(r"\(.*\)|void ", "", each) for each in faults) == [
        "sm_80: convolution_kernel<Ampere> has a trap",
        "sm_80: convolution_kernel<Ampere> has no matrix instruction",
        "sm_80: wide_sum<float> has float64 arithmetic in an inner loop",
    ]
