"""Computes float32 matrix products with oneDNN's `brgemm` microkernel, which torch exports, at full precision.

oneDNN generates the microkernel for the exact block shape. For the small matrices of a policy it is faster than BLAS,
and needs no tensor objects. Each thread gets the same rows as in the surrounding loops, so they stay in its cache.
"""

import functools
import math
import sys
from collections.abc import Callable

import torch

from marl.accelerate.backends.cpu.program import BufferView, Call

MAX_WEIGHT_SIZE = 2**18
"""BLAS computes a product if all three of its matrices have more elements, unless it is slow on this CPU."""
MIN_MULTIPLICATIONS_PER_THREAD = 2**18
MIN_ROWS_PER_THREAD = 16

SOURCE = """
namespace at::native::cpublas {
void brgemm(int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, bool, const float*, const float*, float*, bool);
}
namespace matmul {
constexpr int64_t ROW_BLOCK = 256, INNER_BLOCK = 128, COLUMN_BLOCK = 64;

struct Matrix {
    float* data;
    int64_t batch_stride, row_stride, column_stride;
    Matrix offset(int64_t batch, int64_t row, int64_t column) const {
        float* start = data + batch * batch_stride + row * row_stride + column * column_stride;
        return {start, batch_stride, row_stride, column_stride};
    }
};

// Returns a row-major block: `source` itself, or its copy in `buffer` if it is column-major.
static C10_NOINLINE Matrix make_row_major(Matrix source, int64_t rows, int64_t columns, float* buffer) {
    if (source.column_stride == 1) return source;
    int64_t tiled_rows = rows / 8 * 8, tiled_columns = columns / 8 * 8, stride = source.column_stride;
    for (int64_t column = 0; column < tiled_columns; column += 8)
        for (int64_t row = 0; row < tiled_rows; row += 8)
            at::vec::transpose_mxn<float, 8, 8>(
                source.data + column * stride + row, stride, buffer + row * columns + column, columns);
    for (int64_t row = 0; row < rows; ++row)
        for (int64_t column = row < tiled_rows ? tiled_columns : 0; column < columns; ++column)
            buffer[row * columns + column] = source.data[column * stride + row];
    return {buffer, 0, columns, 1};
}

static void multiply_serially(Matrix left, Matrix right, Matrix result, int64_t rows, int64_t inner, int64_t columns) {
    alignas(64) float left_buffer[ROW_BLOCK * INNER_BLOCK], right_buffer[INNER_BLOCK * COLUMN_BLOCK];
    for (int64_t row = 0; row < rows; row += ROW_BLOCK) {
        int64_t height = std::min(ROW_BLOCK, rows - row);
        for (int64_t index = 0; index < inner; index += INNER_BLOCK) {
            int64_t depth = std::min(INNER_BLOCK, inner - index);
            Matrix a = make_row_major(left.offset(0, row, index), height, depth, left_buffer);
            for (int64_t column = 0; column < columns; column += COLUMN_BLOCK) {
                int64_t width = std::min(COLUMN_BLOCK, columns - column);
                Matrix b = make_row_major(right.offset(0, index, column), depth, width, right_buffer);
                at::native::cpublas::brgemm(height, width, depth, a.row_stride, b.row_stride, result.row_stride,
                    index > 0, a.data, b.data, result.offset(0, row, column).data, false);
            }
        }
    }
}

// Splits each product of the batch into row_parts * inner_parts tasks. The result does not depend on thread_count.
static C10_NOINLINE void multiply(Matrix left, Matrix right, Matrix result, int64_t batch_size, int64_t rows,
        int64_t inner, int64_t columns, int64_t row_parts, int64_t inner_parts, int thread_count) {
    int64_t parts = row_parts * inner_parts, size = rows * columns;
    std::unique_ptr<float[]> partial_sums(inner_parts > 1 ? new float[batch_size * inner_parts * size] : nullptr);
    auto run_task = [&](int64_t task) {
        int64_t batch = task / parts, row_part = task % row_parts, inner_part = task % parts / row_parts;
        int64_t row = rows * row_part / row_parts, index = inner * inner_part / inner_parts;
        Matrix destination = inner_parts == 1 ? result.offset(batch, row, 0)
            : Matrix{partial_sums.get(), size, columns, 1}.offset(batch * inner_parts + inner_part, row, 0);
        multiply_serially(left.offset(batch, row, index), right.offset(batch, index, 0), destination,
            rows * (row_part + 1) / row_parts - row, inner * (inner_part + 1) / inner_parts - index, columns);
    };
    if (thread_count == 1) {
        for (int64_t task = 0; task < batch_size * parts; ++task) run_task(task);
    } else {
        #pragma omp parallel for schedule(static)
        for (int64_t task = 0; task < batch_size * parts; ++task) run_task(task);
    }
    if (inner_parts == 1) return;
    using Vector = at::vec::Vectorized<float>;
    for (int64_t batch = 0; batch < batch_size; ++batch)
        for (int64_t row = 0; row < rows; ++row) {
            float* sum = result.offset(batch, row, 0).data;
            const float* first = partial_sums.get() + batch * inner_parts * size + row * columns;
            for (int64_t part = 1; part < inner_parts; ++part)
                at::vec::map2(std::plus<Vector>(), sum, part == 1 ? first : sum, first + part * size, columns);
        }
}
}
"""


@functools.cache
def is_available() -> bool:
    """Return whether `brgemm` runs through oneDNN here."""
    has_avx2 = torch.cpu.get_capabilities().get("avx2", False)
    return sys.platform == "linux" and torch.backends.mkldnn.is_available() and has_avx2


def is_blas_slow() -> bool:
    """Return whether this is an AMD CPU with AVX-512, which torch's BLAS does not use there."""
    capabilities = torch.cpu.get_capabilities()
    return capabilities.get("avx512_f", False) and "AMD" in capabilities["cpu_name"]


def should_compute_call(call: Call) -> bool:
    """Return whether `call` is a matrix product that `format_call` supports, and that BLAS would not compute faster."""
    if call.name not in ("aten.mm.out", "aten.bmm.out") or not is_available():
        return False
    left, right, result = call.get_views()
    if result.dtype != torch.float32 or 0 in (*left.shape, *right.shape):
        return False
    if _get_strides(result)[2] != 1 or not all(map(_is_blas_layout, (left, right, result))):
        return False
    return is_blas_slow() or min(math.prod(view.shape[-2:]) for view in (left, right, result)) <= MAX_WEIGHT_SIZE


def format_call(call: Call, format_address: Callable[[BufferView], str]) -> str:
    """Return the C++ expression of a matrix product, whose work is divided evenly between the threads."""
    left, right, result = call.get_views()
    batch_size = math.prod(left.shape[:-2])
    row_count, inner_size = left.shape[-2:]
    column_count = right.shape[-1]
    # With few rows, the time depends on loading the right operand rather than on the multiplications.
    multiplication_count = batch_size * max(row_count, MIN_ROWS_PER_THREAD) * inner_size * column_count
    thread_count = max(1, min(torch.get_num_threads(), multiplication_count // MIN_MULTIPLICATIONS_PER_THREAD))
    # In a weight gradient, the inner axis is the one that the surrounding loops divide between the threads.
    splits_inner_axis = inner_size > 2 * row_count
    part_count = thread_count // math.gcd(batch_size, thread_count)
    part_count = max(1, min(part_count, (inner_size if splits_inner_axis else row_count) // MIN_ROWS_PER_THREAD))
    part_counts = (1, part_count) if splits_inner_axis else (part_count, 1)
    matrices = [
        f"{{(float*)({format_address(view)}), {', '.join(map(str, _get_strides(view)))}}}"
        for view in (left, right, result)
    ]
    sizes = (batch_size, row_count, inner_size, column_count, *part_counts, thread_count)
    return f"matmul::multiply({', '.join([*matrices, *map(str, sizes)])})"


def _get_strides(view: BufferView) -> tuple[int, int, int]:
    """Return the batch, row and column strides. An axis of size 1, whose stride is arbitrary, gets a row-major one."""
    batch_stride, row_stride, column_stride = (0, *view.strides)[-3:]
    row_count, column_count = view.shape[-2:]
    if column_count == 1:
        column_stride = 1
    if row_count == 1:
        row_stride = column_count if column_stride == 1 else 1
    return batch_stride, row_stride, column_stride


def _is_blas_layout(view: BufferView) -> bool:
    """Return whether each matrix is row-major without overlapping rows, or column-major."""
    _, row_stride, column_stride = _get_strides(view)
    return row_stride >= view.shape[-1] if column_stride == 1 else row_stride == 1
