/* The inner loops of quantization. kernels.py has the same in NumPy, and the two agree bit for bit.
 *
 * The loops are plain C, shaped so that compilers vectorize them. On x86-64 each is compiled for AVX2
 * too, which is enough to wait on memory, and the caller picks what the CPU has. They need IEEE arithmetic.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

#ifdef __FAST_MATH__
#error "these loops round with IEEE addition"
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define PREFETCH(address) __builtin_prefetch((const void *)(address), 0, 2)
#else
#define INLINE static __inline
#define PREFETCH(address)
#define restrict __restrict
#endif

enum { TILE = 1024, MIN_BLOCK = 32, LINE = 16 }; /* in floats: what L1 holds with ease, and one cache line */
enum { LANES = 64 };                             /* sums that the vector registers hold side by side */
#define INFINITY_BITS 0x7F800000
#define MIN_SCALE (1.0 / 1152921504606846976.0) /* 2^-60 */
#define ROUNDER 12582912.0f /* adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits */
#define ROUNDER_BITS 0x4B400000

typedef struct {
    const float *values; /* `groups` runs of `width` */
    size_t groups, width, depth; /* the floats that `second` has for each group */
    void *first, *second, *third; /* named where each loop unpacks them */
    int bits, low, high;
} Task;

INLINE int32_t bits_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(int32_t bits) {
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* The hardware stops at the end of each page. The address need not be valid. */
INLINE void fetch(const float *values, size_t ahead, size_t count) {
    for (size_t i = 0; i < count; i += LINE) PREFETCH((uintptr_t)values + 4 * (ahead + i));
}

/* Magnitudes sort as their bits do, with infinity and NaN last. */
INLINE int32_t peak_bits(const float *values, size_t count) {
    int32_t peak = 0;
    for (size_t i = 0; i < count; i++) {
        int32_t magnitude = bits_of(values[i]) & 0x7FFFFFFF;
        peak = magnitude > peak ? magnitude : peak;
    }
    return peak;
}

/* Where the scale comes from the peak, the quotient is known to fit. */
INLINE void round_within(const float *restrict values, size_t count, float scale, int32_t *restrict codes) {
    for (size_t i = 0; i < count; i++) codes[i] = bits_of(values[i] / scale + ROUNDER);
}

INLINE void round_clipped(const float *restrict values, size_t count, float scale, int low, int high, int zero,
                          int32_t *restrict codes) {
    float bottom = (float)(low - zero), top = (float)(high - zero);
    for (size_t i = 0; i < count; i++) {
        float quotient = values[i] / scale;
        quotient = quotient > bottom ? quotient : bottom;
        quotient = quotient < top ? quotient : top;
        codes[i] = bits_of(quotient + ROUNDER) + zero;
    }
}

/* Stores the low bits of each quantized value, the first in the lowest place, and returns where it stopped. */
INLINE uint8_t *pack(const int32_t *restrict codes, size_t count, int bits, uint8_t *restrict out) {
    if (bits == 8) {
        for (size_t i = 0; i < count; i++) out[i] = (uint8_t)codes[i];
    } else if (bits == 4) {
        for (size_t i = 0; i < count / 2; i++) {
            uint64_t pair;
            memcpy(&pair, codes + 2 * i, 8);
            out[i] = (uint8_t)((pair & 15) | (pair >> 28 & 0xF0));
        }
    } else {
        for (size_t i = 0; i < count / 4; i++) {
            const int32_t *four = codes + 4 * i;
            out[i] = (uint8_t)((four[0] & 3) | (four[1] & 3) << 2 | (four[2] & 3) << 4 | four[3] << 6);
        }
    }
    return out + count * bits / 8;
}

/* One float32 scale per group, from its peak. Returns whether all values are finite. */
INLINE int channels(const Task *task) {
    uint8_t *out = task->first;
    float *scales = task->second;
    int32_t codes[TILE];
    size_t width = task->width;
    for (size_t group = 0; group < task->groups; group++) {
        const float *row = task->values + group * width;
        int32_t peak = peak_bits(row, width);
        if (peak >= INFINITY_BITS) return 0;
        double wanted = (double)float_of(peak) / task->high;
        float scale = scales[group] = (float)(wanted > MIN_SCALE ? wanted : MIN_SCALE);
        for (size_t done = 0; done < width; done += TILE / 8) {
            size_t count = smaller(TILE / 8, width - done);
            fetch(row + done, width, count); /* the next row arrives while this one is divided */
            round_within(row + done, count, scale, codes);
            out = pack(codes, count, task->bits, out);
        }
    }
    return 1;
}

/* One float16 scale per group, rounded up so that it is exact in bfloat16 too. */
INLINE int blocks_of(const Task *task, size_t width) {
    uint8_t *out = task->first;
    uint16_t *halves = task->second;
    int32_t codes[TILE], peaks[TILE / MIN_BLOCK];
    float steps[TILE / MIN_BLOCK], last = (float)task->high;
    for (size_t group = 0; group < task->groups; group += TILE / width) {
        const float *tile = task->values + group * width;
        size_t count = smaller(TILE / width, task->groups - group);
        int32_t highest = 0, lowest_step = INFINITY_BITS;
        for (size_t i = 0; i < count; i++) {
            fetch(tile + i * width, TILE, width / 2);
            peaks[i] = peak_bits(tile + i * width, width);
        }
        for (size_t i = 0; i < count; i++) {
            int32_t step = bits_of(float_of(peaks[i]) / last);
            step = step < 0x33800000 ? 0x33800000 : step > 0x477F0000 ? 0x477F0000 : step; /* 2^-24 to 65280 */
            step = (step + 0xFFFF) & ~0xFFFF;
            steps[i] = float_of(step);
            halves[group + i] = (uint16_t)((uint32_t)(step - 0x38000000) >> 13);
            highest = peaks[i] > highest ? peaks[i] : highest;
            lowest_step = step < lowest_step ? step : lowest_step;
        }
        if (highest >= INFINITY_BITS) return 0;
        if (lowest_step >= 0x38800000 && highest <= 0x477F0000) { /* every scale is a normal float16, and large enough */
            for (size_t i = 0; i < count; i++) {
                fetch(tile + i * width, TILE + width / 2, width / 2);
                round_within(tile + i * width, width, steps[i], codes + i * width);
            }
        } else {
            for (size_t i = 0; i < count; i++) {
                if (bits_of(steps[i]) < 0x38800000) { /* float16 counts these in units of 2^-24 */
                    halves[group + i] = (uint16_t)(bits_of(steps[i] * 16777216.0f + ROUNDER) - ROUNDER_BITS);
                    steps[i] = halves[group + i] / 16777216.0f;
                }
                round_clipped(tile + i * width, width, steps[i], task->low, task->high, 0, codes + i * width);
            }
        }
        out = pack(codes, count * width, task->bits, out);
    }
    return 1;
}

INLINE int blocks(const Task *task) {
    return task->width == MIN_BLOCK ? blocks_of(task, MIN_BLOCK) : blocks_of(task, task->width); /* unrolled */
}

/* Each group on the scale and zero point that it is given. */
INLINE int on_grid(const Task *task) {
    uint8_t *out = task->first;
    const float *scales = task->second;
    const int32_t *zeros = task->third;
    int32_t codes[TILE];
    for (size_t group = 0; group < task->groups; group++) {
        for (size_t done = 0; done < task->width; done += TILE / 8) {
            const float *values = task->values + group * task->width + done;
            size_t count = smaller(TILE / 8, task->width - done);
            fetch(values, TILE, count);
            round_clipped(values, count, scales[group], task->low, task->high, zeros[group], codes);
            out = pack(codes, count, task->bits, out);
        }
    }
    return 1;
}

/* The lowest and the highest value of each group, or NaN for both. Integer comparisons vectorize; float ones do not. */
INLINE int extremes(const Task *task) {
    float *lows = task->first, *highs = task->second;
    for (size_t group = 0; group < task->groups; group++) {
        const float *values = task->values + group * task->width;
        int32_t most_positive = INT32_MIN;
        uint32_t most_negative = 0, nearest_zero = UINT32_MAX;
        for (size_t i = 0; i < task->width; i++) {
            int32_t bits = bits_of(values[i]);
            most_positive = bits > most_positive ? bits : most_positive;
            most_negative = (uint32_t)bits > most_negative ? (uint32_t)bits : most_negative;
            nearest_zero = (uint32_t)bits < nearest_zero ? (uint32_t)bits : nearest_zero;
        }
        int has_nan = most_positive > INFINITY_BITS || most_negative > 0xFF800000u;
        lows[group] = float_of(has_nan ? 0x7FC00000 : (int32_t)(most_negative >> 31 ? most_negative : nearest_zero));
        highs[group] = float_of(has_nan ? 0x7FC00000 : most_positive >= 0 ? most_positive : (int32_t)nearest_zero);
    }
    return 1;
}

/* The nearest float16 values, ties to even. Returns whether all are finite. */
INLINE int halves(const Task *task) {
    uint16_t *restrict out = task->first;
    int32_t peak = 0;
    for (size_t i = 0; i < task->groups * task->width; i++) {
        int32_t bits = bits_of(task->values[i]), magnitude = bits & 0x7FFFFFFF;
        uint32_t normal = ((uint32_t)magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
        uint32_t subnormal = (uint32_t)bits_of(float_of(magnitude) + 0.5f) - 0x3F000000; /* the sum counts in 2^-24 */
        out[i] = (uint16_t)((magnitude < 0x38800000 ? subnormal : normal) | ((uint32_t)bits >> 16 & 0x8000));
        peak = magnitude > peak ? magnitude : peak;
    }
    return peak < 0x477FF000; /* 65520 rounds to infinity */
}

INLINE float nearest_level(float value, float low, float high) {
    value = value > low ? value : low;
    value = value < high ? value : high;
    return value + ROUNDER - ROUNDER;
}

INLINE void errors_from(const Task *task, size_t start, size_t count) {
    size_t groups = task->groups;
    float low = (float)task->low, high = (float)task->high;
    for (size_t trial = 0; trial < task->depth; trial++) {
        const float *inverses = (const float *)task->second + trial * groups + start;
        float sums[LANES] = {0};
        for (size_t place = 0; place < task->width; place++) {
            const float *values = task->values + place * groups + start;
            const float *masses = (const float *)task->third + place * groups + start;
            for (size_t i = 0; i < count; i++) {
                float scaled = values[i] * inverses[i], error = scaled - nearest_level(scaled, low, high);
                sums[i] += error * error * masses[i];
            }
        }
        memcpy((float *)task->first + trial * groups + start, sums, 4 * count);
    }
}

/* Each group's weighted squared error under each of `depth` scales. Here a group is a column of the values. */
INLINE int errors(const Task *task) {
    size_t start = 0;
    for (; start + LANES <= task->groups; start += LANES) errors_from(task, start, LANES); /* unrolled */
    errors_from(task, start, task->groups - start);
    return 1;
}

INLINE void feed_back_from(const Task *task, size_t strip, size_t start, size_t count) {
    size_t width = task->width, rows = task->depth;
    float *wanted = (float *)task->first + strip * width * rows + start;
    float *errors = (float *)task->second + strip * width * rows + start;
    const float *scales = (const float *)task->third + strip * (width + 2) * rows + start;
    const float *lows = scales + width * rows, *highs = lows + rows;
    for (size_t column = 0; column < width; column++) {
        const float *gains = task->values + (strip * width + column) * width, *steps = scales + column * rows;
        float sums[LANES];
        memcpy(sums, wanted + column * rows, 4 * count);
        for (size_t earlier = 0; earlier < column; earlier++) {
            for (size_t i = 0; i < count; i++) sums[i] += gains[earlier] * errors[earlier * rows + i];
        }
        for (size_t i = 0; i < count; i++) sums[i] = nearest_level(sums[i] / steps[i], lows[i], highs[i]);
        for (size_t i = 0; i < count; i++) errors[column * rows + i] -= sums[i] * steps[i];
        memcpy(wanted + column * rows, sums, 4 * count);
    }
}

/* Rounds strips of columns, each column with the errors of those before it. kernels.py tells the layout. */
INLINE int feed_back(const Task *task) {
    for (size_t strip = 0; strip < task->groups / task->width; strip++) {
        size_t start = 0;
        for (; start + LANES <= task->depth; start += LANES) feed_back_from(task, strip, start, LANES);
        feed_back_from(task, strip, start, task->depth - start);
    }
    return 1;
}

enum { LONGEST_RUN = 8 };
typedef struct {
    float wanted[LONGEST_RUN][LANES], spares[LANES];                         /* given */
    float levels[LONGEST_RUN][LANES], errors[LONGEST_RUN][LANES], costs[LANES]; /* found */
} Run;

/* Rounds the run of columns that starts at `first`, under its spare values. */
INLINE void try_spares(const Task *task, size_t first, const float *weights, size_t count, Run *restrict run) {
    float low = (float)task->low, high = (float)task->high;
    for (size_t i = 0; i < count; i++) run->costs[i] = 0;
    for (size_t k = 0; k < (size_t)task->bits; k++) {
        const float *terms = task->values + (first + k) * task->width;
        float cost = terms[task->groups], step = terms[task->groups + 1], sums[LANES];
        memcpy(sums, run->wanted[k], 4 * count);
        for (size_t earlier = 0; earlier < k; earlier++) {
            for (size_t i = 0; i < count; i++) sums[i] += terms[first + earlier] * run->errors[earlier][i];
        }
        for (size_t i = 0; i < count; i++) {
            float shift = run->spares[i] * step, level = nearest_level(sums[i] - shift, low, high);
            float stored = level + shift, miss = sums[i] - stored;
            run->levels[k][i] = level;
            run->errors[k][i] = weights[k * task->depth + i] - stored;
            run->costs[i] += miss * miss * cost;
        }
    }
}

INLINE void lattice_from(const Task *task, size_t start, size_t count) {
    size_t columns = task->groups, rows = task->depth, length = task->bits;
    float *wanted = (float *)task->first + start, *errors = (float *)task->second + start;
    Run run;
    for (size_t first = 0; first < columns; first += length) {
        float least[LANES], best[LANES];
        for (size_t k = 0; k < length; k++) {
            const float *gains = task->values + (first + k) * task->width;
            float sums[LANES];
            memcpy(sums, wanted + (first + k) * rows, 4 * count);
            for (size_t earlier = 0; earlier < first; earlier++) {
                for (size_t i = 0; i < count; i++) sums[i] += gains[earlier] * errors[earlier * rows + i];
            }
            memcpy(run.wanted[k], sums, 4 * count);
        }
        for (int spare = task->low; spare <= task->high + 1; spare++) { /* the last pass repeats the best */
            for (size_t i = 0; i < count; i++) run.spares[i] = spare > task->high ? best[i] : (float)spare;
            try_spares(task, first, errors + first * rows, count, &run);
            for (size_t i = 0; i < count; i++) {
                int is_better = spare == task->low || run.costs[i] < least[i];
                best[i] = is_better ? run.spares[i] : best[i];
                least[i] = is_better ? run.costs[i] : least[i];
            }
        }
        for (size_t k = 0; k < length; k++) {
            memcpy(wanted + (first + k) * rows, run.levels[k], 4 * count);
            memcpy(errors + (first + k) * rows, run.errors[k], 4 * count);
        }
        memcpy(wanted + (columns + first / length) * rows, best, 4 * count);
    }
}

/* As `feed_back` for one strip, where each run of `bits` columns shares a spare value. kernels.py tells the layout. */
INLINE int lattice(const Task *task) {
    size_t start = 0;
    for (; start + LANES <= task->depth; start += LANES) lattice_from(task, start, LANES);
    lattice_from(task, start, task->depth - start);
    return 1;
}

enum { CHANNELS, BLOCKS, ON_GRID, EXTREMES, HALVES, ERRORS, FEED_BACK, LATTICE };

INLINE int dispatch(int loop, const Task *task) {
    switch (loop) {
        case CHANNELS: return channels(task);
        case BLOCKS: return blocks(task);
        case ON_GRID: return on_grid(task);
        case EXTREMES: return extremes(task);
        case HALVES: return halves(task);
        case ERRORS: return errors(task);
        case FEED_BACK: return feed_back(task);
        case LATTICE: return lattice(task);
        default: return -1;
    }
}

#define VARIANT(name, attributes) \
    attributes static int name(int loop, const Task *task) { return dispatch(loop, task); }

VARIANT(portable, )
#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_VARIANTS
VARIANT(avx2, __attribute__((target("avx2"))))
#endif

static struct {
    const char *name;
    int (*run)(int, const Task *);
} variants[2]; /* those that this CPU runs, the fastest first */
static int variant_count;

static void add_variant(const char *name, int (*run)(int, const Task *)) {
    variants[variant_count].name = name;
    variants[variant_count++].run = run;
}

static int is_sound(int loop, const Task *task, const Py_buffer *views) {
    size_t width = task->width, groups = task->groups, code_bytes = groups * width * task->bits / 8;
    size_t sizes[4] = {groups * width * 4, code_bytes, groups * (loop == BLOCKS ? 2 : 4), loop == ON_GRID ? groups * 4 : 0};
    if (loop == EXTREMES) sizes[1] = groups * 4;
    if (loop == HALVES) sizes[1] = groups * width * 2, sizes[2] = 0;
    if (loop >= ERRORS) sizes[1] = sizes[2] = groups * task->depth * 4;
    if (loop == ERRORS) sizes[3] = sizes[0];
    if (loop == FEED_BACK) sizes[3] = groups / width * (width + 2) * task->depth * 4;
    if (loop == LATTICE) {
        if (task->bits < 1 || task->bits > LONGEST_RUN || groups % task->bits || width != groups + 2) return 0;
        sizes[1] += groups / task->bits * task->depth * 4;
    }
    for (int i = 0; i < 4; i++) {
        if ((size_t)views[i].len != sizes[i] || (sizes[i] && (uintptr_t)views[i].buf % 4)) return 0;
    }
    if (loop == BLOCKS && (width % MIN_BLOCK || width > TILE)) return 0;
    return loop >= EXTREMES || ((task->bits == 8 || task->bits == 4 || task->bits == 2) && width * task->bits % 8 == 0);
}

static PyObject *run(PyObject *module, PyObject *arguments) {
    int variant, loop, result = -1;
    Py_ssize_t width;
    Py_buffer views[4];
    Task task;
    if (!PyArg_ParseTuple(arguments, "iiy*nw*w*y*iii", &variant, &loop, views, &width, views + 1, views + 2, views + 3,
                          &task.bits, &task.low, &task.high)) {
        return NULL;
    }
    task.values = views[0].buf, task.first = views[1].buf, task.second = views[2].buf, task.third = views[3].buf;
    task.width = width, task.groups = width > 0 ? views[0].len / 4 / width : 0;
    task.depth = task.groups ? views[2].len / 4 / task.groups : 0;
    if (0 <= variant && variant < variant_count && width > 0 && is_sound(loop, &task, views)) {
        Py_BEGIN_ALLOW_THREADS
        result = variants[variant].run(loop, &task);
        Py_END_ALLOW_THREADS
    }
    for (int i = 0; i < 4; i++) PyBuffer_Release(views + i);
    if (result < 0) return PyErr_Format(PyExc_ValueError, "the arrays do not suit loop %d", loop);
    return PyBool_FromLong(result);
}

/* The extremes of many arrays in one call. It skips those that are empty, unaligned or not contiguous. */
static PyObject *bounds(PyObject *module, PyObject *arguments) {
    int variant;
    PyObject *arrays;
    Py_buffer results;
    if (!PyArg_ParseTuple(arguments, "iO!w*", &variant, &PyList_Type, &arrays, &results)) return NULL;
    Py_ssize_t count = PyList_Size(arrays);
    int is_valid = 0 <= variant && variant < variant_count && results.len == 8 * count;
    Py_buffer *views = is_valid ? PyMem_Calloc(count + 1, sizeof(Py_buffer)) : NULL;
    if (views) {
        for (Py_ssize_t i = 0; i < count; i++) {
            if (PyObject_GetBuffer(PyList_GetItem(arrays, i), views + i, PyBUF_SIMPLE) < 0) {
                PyErr_Clear();
                views[i] = (Py_buffer){0};
            }
        }
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) {
            float *pair = (float *)results.buf + 2 * i;
            Task task = {views[i].buf, 1, views[i].len / 4, 0, pair, pair + 1};
            if (task.width && (uintptr_t)task.values % 4 == 0) variants[variant].run(EXTREMES, &task);
        }
        Py_END_ALLOW_THREADS
        for (Py_ssize_t i = 0; i < count; i++) PyBuffer_Release(views + i);
        PyMem_Free(views);
    }
    PyBuffer_Release(&results);
    if (!is_valid) return PyErr_Format(PyExc_ValueError, "the results do not suit %zd arrays", count);
    return views ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *names(PyObject *module, PyObject *unused) {
    return Py_BuildValue(variant_count == 2 ? "[ss]" : "[s]", variants[0].name, variants[1].name);
}

static PyMethodDef methods[] = {
    {"run", run, METH_VARARGS, "run(variant, loop, values, width, first, second, third, bits, low, high)"},
    {"bounds", bounds, METH_VARARGS, "bounds(variant, arrays, results)"},
    {"variants", names, METH_NOARGS, "The instruction sets that this CPU runs, the fastest first."},
    {NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_kernels", NULL, 0, methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    variant_count = 0;
#ifdef HAS_VARIANTS
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2")) add_variant("avx2", avx2);
#endif
    add_variant("portable", portable);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "VERSION", 3) < 0) Py_CLEAR(module); /* as in kernels.py */
    return module;
}
