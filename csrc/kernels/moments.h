/* A sampling kernel that is compiled with double vectors, since squares of floats can overflow. */
moments ISA(finite_moments)(const float *x, size_t n, double origin) {
    vec count = vzero(), sum = vzero(), squares = vzero();
    size_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        vec d = vsub(vload_as(PS_F32, (const char *)(x + i)), vsplat(origin));
        vmask banned = vequal(d, vminus_inf());
        d = vzero_where(banned, d);
        count = vadd(count, vzero_where(banned, vsplat(1)));
        sum = vadd(sum, d);
        squares = vadd(squares, vmul(d, d));
    }
    moments total = {vsum_across(count), vsum_across(sum), vsum_across(squares)};
    for (; i < n; i++) {
        double d = x[i] - origin;
        if (d > -INFINITY)
            total = (moments){total.count + 1, total.sum + d, total.squares + d * d};
    }
    return total;
}
