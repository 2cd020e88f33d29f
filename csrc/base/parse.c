#include "base/parse.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

enum { WORD_BYTES = 64 };

typedef struct unit {
    const char *names; /* "a|b|c" */
    int64_t factor;
} unit;

/* Lower case, '_' for '-', and no blanks or quotes around it. False if it is too long. */
static bool normalize(const char *text, char word[WORD_BYTES]) {
    static const char padding[] = " \t\r\n\"'";
    text += strspn(text, padding);
    size_t length = strlen(text);
    while (length > 0 && strchr(padding, text[length - 1])) length--;
    if (length >= WORD_BYTES) return false;
    for (size_t i = 0; i < length; i++) {
        word[i] = (char)(text[i] == '-' ? '_' : tolower((unsigned char)text[i]));
    }
    word[length] = '\0';
    return true;
}

int mscc_position_in(const char *word, const char *names, bool start_is_enough) {
    const size_t wanted = strlen(word);
    int found = -1, starts = 0;
    for (int position = 0;; position++) {
        const size_t length = strcspn(names, "|");
        if (wanted <= length && strncmp(word, names, wanted) == 0) {
            if (wanted == length) return position;
            found = position;
            starts++;
        }
        if (names[length] == '\0') return start_is_enough && starts == 1 ? found : -1;
        names += length + 1;
    }
}

/* A decimal number and one of `units`. Written out because strtod obeys the locale. */
static bool parse_quantity(const char *text, const unit *units, int64_t *value) {
    char word[WORD_BYTES] = "";
    if (!normalize(text, word)) return false;
    double number = 0, divisor = 1;
    bool fraction = false, digits = false;
    const char *at = word;
    for (; isdigit((unsigned char)*at) || (*at == '.' && !fraction); at++) {
        if (*at == '.') {
            fraction = true;
            continue;
        }
        digits = true;
        number = number * 10 + (*at - '0');
        if (fraction) divisor *= 10;
    }
    at += strspn(at, " \t");
    for (; digits && units->names; units++) {
        if (mscc_position_in(at, units->names, false) < 0) continue;
        const double scaled = number * (double)units->factor / divisor;
        if (scaled >= 0x1p62) return false;
        if (units->factor == 1 && scaled != (double)(int64_t)scaled) return false;
        *value = (int64_t)scaled;
        return true;
    }
    return false;
}

bool mscc_parse_switch(const char *text, int64_t *value) {
    char word[WORD_BYTES];
    if (!normalize(text, word)) return false;
    const bool on = mscc_position_in(word, "1|on|true|yes|y|enable|enabled", false) >= 0;
    if (!on && mscc_position_in(word, "0|off|false|no|n|disable|disabled", false) < 0) return false;
    *value = on;
    return true;
}

bool mscc_parse_choice(const char *text, const char *choices, int64_t *value) {
    char word[WORD_BYTES];
    const int position = normalize(text, word) ? mscc_position_in(word, choices, true) : -1;
    if (position >= 0) *value = position;
    return position >= 0;
}

bool mscc_parse_integer(const char *text, int64_t *value) {
    static const unit units[] = {{"", 1}, {0}};
    const char *start = text + strspn(text, " \t");
    if (*start != '-') return parse_quantity(text, units, value);
    if (!parse_quantity(start + 1, units, value)) return false;
    *value = -*value;
    return true;
}

bool mscc_parse_bytes(const char *text, int64_t *value) {
    static const unit units[] = {{"|b|byte|bytes", 1},       {"k|kb|ki|kib", 1 << 10},
                                 {"m|mb|mi|mib", 1 << 20},   {"g|gb|gi|gib", 1 << 30},
                                 {"t|tb|ti|tib", 1LL << 40}, {0}};
    return parse_quantity(text, units, value);
}

bool mscc_parse_percent(const char *text, int64_t *value) {
    static const unit units[] = {{"%", 100}, {0}};
    return parse_quantity(text, units, value);
}

bool mscc_parse_duration(const char *text, int64_t *value) {
    static const unit units[] = {{"ms", 1},
                                 {"|s|sec|second|seconds", 1000},
                                 {"m|min|minute|minutes", 60000},
                                 {"h|hour|hours", 3600000},
                                 {0}};
    return parse_quantity(text, units, value);
}

int mscc_edit_distance(const char *first, const char *second) {
    const int columns = (int)strnlen(second, WORD_BYTES);
    int row[WORD_BYTES + 1] = {0};
    for (int j = 0; j <= columns; j++) row[j] = j;
    for (; *first; first++) {
        int diagonal = row[0]++;
        for (int j = 1; j <= columns; j++) {
            const int changed = diagonal + (toupper((unsigned char)*first) != second[j - 1]);
            diagonal = row[j];
            row[j] = MSCC_MIN_OF(changed, MSCC_MIN_OF(row[j], row[j - 1]) + 1);
        }
    }
    return row[columns];
}

bool mscc_list_admits(const char *list, const char *name, int port) {
    static const char separators[] = ", \t\r\n";
    list += strspn(list, separators);
    const bool excludes = *list == '^' || *list == '\0';
    list += *list == '^';
    const bool whole = *list == '=';
    for (list += whole; *(list += strspn(list, separators)); list += strcspn(list, separators)) {
        const size_t entry = strcspn(list, separators);
        const char *colon = port == 0 ? NULL : memchr(list, ':', entry);
        const size_t length = colon ? (size_t)(colon - list) : entry;
        if (strncmp(name, list, length) != 0 || (whole && name[length] != '\0')) continue;
        const bool has_port =
            colon && isdigit((unsigned char)colon[1]); /* NCCL's "a::0" has none */
        if (!has_port || strtol(colon + 1, NULL, 10) == port) return !excludes;
    }
    return excludes;
}
