#include "base/dtypes.h"

#include "base/system.h"

const mscc_dtype_info *mscc_dtype_of(unsigned dtype) {
    static const mscc_dtype_info unknown = {.name = "an unknown dtype"};
    static const mscc_dtype_info table[] = {
#define MSCC_DTYPE(name, text, class, stored, wide, nan) \
    [MSCC_##name] = {text, sizeof(stored), MSCC_MEANS_##class, nan},
#include "base/dtypes.def"
#undef MSCC_DTYPE
    };
    return dtype < MSCC_COUNT(table) ? &table[dtype] : &unknown;
}

const char *mscc_reduction_name(unsigned reduction) {
    static const char *const names[] = {
        [MSCC_SUM] = "SUM",         [MSCC_AVG] = "AVG",
        [MSCC_PRODUCT] = "PRODUCT", [MSCC_MIN] = "MIN",
        [MSCC_MAX] = "MAX",         [MSCC_PREMUL_SUM] = "PREMUL_SUM",
        [MSCC_BAND] = "BAND",       [MSCC_BOR] = "BOR",
        [MSCC_BXOR] = "BXOR",       [MSCC_WRAPPING_AVG] = "WRAPPING_AVG",
    };
    return reduction < MSCC_COUNT(names) ? names[reduction] : "an unknown reduction";
}
