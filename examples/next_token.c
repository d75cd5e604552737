/* Attends, takes a softmax and draws a token, through pysoftmax's C API.
 *
 *   cc examples/next_token.c -o next_token \
 *      -I"$(python -I -c 'import pysoftmax.capi as c; print(c.get_include())')" \
 *      "$(python -I -c 'import pysoftmax.capi as c; print(c.get_library())')"
 *
 * With -I, Python finds the installed package, and not the source folder of a clone. */
#include <stdio.h>
#include <stdlib.h>

#include <pysoftmax.h>

static int64_t checked(int64_t result) {
    if (result < 0) {
        fprintf(stderr, "%s\n", ps_status_text((int)result));
        exit(1);
    }
    return result;
}

int main(void) {
    /* One query that likes both keys equally gives the mean of their values: 1, 2 and 3. */
    const float query[] = {1, 1, 0}, keys[] = {1, 0, 0, 0, 1, 0}, values[] = {0, 2, 4, 2, 2, 2};
    float logits[3], probs[3];
    checked(ps_attention_f32(query, keys, values, logits, 1, 1, 1, 2, 3, 1.0, 1));
    checked(ps_softmax_f32(logits, probs, 1, 3));
    int64_t token = checked(ps_sample_f32(logits, 3, 1.0, 2, 1.0, 0.0, 0.1));
    printf("%.2f %.2f %.2f, token %d\n", probs[0], probs[1], probs[2], (int)token);
    return 0;
}
