"""A product of small matrices inside a kernel, which has no library to call."""

from fl_experiments.engines.stacked.kernels.compiled.vectors import (
    LANES,
    PAIR,
    Vector,
    add_product,
    get,
    helper,
    load,
    store,
    width,
    zeros,
)

ROWS = 5
WIDEST = 4 * LANES if LANES == 16 else PAIR
"""A tile of sums is ROWS × WIDEST values. It takes 20 of AVX-512's 32 registers, and 10 of the others' 16."""


@helper
def multiply(out: tuple, left: tuple, right: tuple, sizes: tuple, adds: bool) -> None:
    """Write left · right to `out`, or add it.

    Each matrix is its array, its start, and the step from row to row. `left` also has that from column to column.
    `sizes` are the rows, the terms of a sum, and the columns, which are a multiple of LANES.
    """
    column = 0
    while column < sizes[2]:
        if sizes[2] - column >= WIDEST:
            column += _multiply_panel(out, left, right, sizes, adds, column, zeros(WIDEST))
        elif sizes[2] - column >= PAIR:
            column += _multiply_panel(out, left, right, sizes, adds, column, zeros(PAIR))
        else:
            column += _multiply_panel(out, left, right, sizes, adds, column, zeros(LANES))


@helper
def _multiply_panel(out: tuple, left: tuple, right: tuple, sizes: tuple, adds: bool, column: int, zero: Vector) -> int:
    """Compute one vector's width of columns, from `column` on, and return that width.

    The last tile repeats the last row, and so stores the same sums several times.
    """
    last = sizes[0] - 1
    sums, first_sum, sum_step = out
    factors, first_factor, row_step, term_step = left
    matrix, first_line, line_step = right
    first_sum += column
    for row0 in range(0, sizes[0], ROWS):
        row1 = min(row0 + 1, last)
        row2 = min(row0 + 2, last)
        row3 = min(row0 + 3, last)
        row4 = min(row0 + 4, last)
        sum0 = sum1 = sum2 = sum3 = sum4 = zero
        if adds:
            sum0 = load(sums, first_sum + row0 * sum_step, zero)
            sum1 = load(sums, first_sum + row1 * sum_step, zero)
            sum2 = load(sums, first_sum + row2 * sum_step, zero)
            sum3 = load(sums, first_sum + row3 * sum_step, zero)
            sum4 = load(sums, first_sum + row4 * sum_step, zero)
        for term in range(sizes[1]):
            line = load(matrix, first_line + term * line_step + column, zero)
            factor = first_factor + term * term_step
            sum0 = add_product(sum0, get(factors, factor + row0 * row_step), line)
            sum1 = add_product(sum1, get(factors, factor + row1 * row_step), line)
            sum2 = add_product(sum2, get(factors, factor + row2 * row_step), line)
            sum3 = add_product(sum3, get(factors, factor + row3 * row_step), line)
            sum4 = add_product(sum4, get(factors, factor + row4 * row_step), line)
        store(sums, first_sum + row0 * sum_step, sum0)
        store(sums, first_sum + row1 * sum_step, sum1)
        store(sums, first_sum + row2 * sum_step, sum2)
        store(sums, first_sum + row3 * sum_step, sum3)
        store(sums, first_sum + row4 * sum_step, sum4)
    return width(zero)
