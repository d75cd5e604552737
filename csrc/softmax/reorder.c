/* Copies an array of any layout into C order, without losing cache lines between their uses. */
#include "softmax/strips.h"

/* Copies `count` elements to adjacent places, for each of `turns` steps along an outer axis. The
 * longer of the two loops goes inside. */
TEMPLATE void copy_block(size_t size, const char *from, ptrdiff_t from_step, char *to,
                         ptrdiff_t to_step, size_t turns, const ptrdiff_t *offsets, size_t count) {
    if (count < LEAST_INNER_COPY && count < turns) {
        for (size_t i = 0; i < count; i++, to += size) {
            const char *source = from + offsets[i];
            UNROLL_BY(4)
            for (ptrdiff_t turn = 0; turn < (ptrdiff_t)turns; turn++)
                memcpy(to + turn * to_step, source + turn * from_step, size);
        }
        return;
    }
    for (; turns--; from += from_step, to += to_step) {
        UNROLL_BY(4)
        for (size_t i = 0; i < count; i++)
            memcpy(to + i * size, from + offsets[i], size);
    }
}

TEMPLATE void copy_blocks(size_t size, const char *from, char *to, const walk *outer,
                          const ptrdiff_t *offsets, size_t count) {
    for (size_t first = 0, turns; first < outer->count; first += turns) {
        turns = min_size(outer->run - first % outer->run, COPY_BLOCK);
        copy_block(size, from + walk_offset(outer, first, X), outer->run_strides[X],
                   to + walk_offset(outer, first, OUT), outer->run_strides[OUT], turns, offsets,
                   count);
    }
}

void copy_in_c_order(const ps_array *from, char *to) {
    size_t size = (size_t)dtype_size(from->dtype), inner_count = 1;
    int split = from->ndim;
    while (split > 1 && inner_count < COPY_BLOCK / 4)
        inner_count *= (size_t)from->shape[--split];
    walk inner, outer;
    walk_start(&inner);
    walk_start(&outer);
    for (int axis = split; axis < from->ndim; axis++)
        walk_add_axis(&inner, (size_t)from->shape[axis],
                      (ptrdiff_t[OPERANDS]){[X] = from->strides[axis]});
    /* The outer axes are walked last one first, which reads a Fortran array in its own order. */
    for (ptrdiff_t axis = split - 1, step = (ptrdiff_t)(inner_count * size); axis >= 0;
         step *= from->shape[axis--])
        walk_add_axis(&outer, (size_t)from->shape[axis],
                      (ptrdiff_t[OPERANDS]){[X] = from->strides[axis], [OUT] = step});

    ptrdiff_t offsets[COPY_BLOCK];
    for (size_t first = 0; first < inner_count; first += COPY_BLOCK) {
        size_t count = min_size(inner_count - first, COPY_BLOCK);
        walk_offsets(&inner, first, count, X, offsets);
        if (size == 8)
            copy_blocks(8, from->data, to + first * size, &outer, offsets, count);
        else if (size == 4)
            copy_blocks(4, from->data, to + first * size, &outer, offsets, count);
        else
            copy_blocks(2, from->data, to + first * size, &outer, offsets, count);
    }
}
