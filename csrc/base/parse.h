/* Values as people type them. Case and surrounding blanks never matter. Each parser returns false,
 * and leaves `*value` alone, for text that it does not understand. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Whether it is more than blanks. Accepts NULL. */
static inline bool mscc_is_given(const char *text) {
    return text && text[strspn(text, " \t\r\n")] != '\0';
}

/* "on", "True", "1", "yes"; "off", "False", "0", "no". */
bool mscc_parse_switch(const char *text, int64_t *value);

/* The position of `text` in "a|b|c". '-' stands for '_', and an unambiguous start is enough. */
bool mscc_parse_choice(const char *text, const char *choices, int64_t *value);

bool mscc_parse_integer(const char *text, int64_t *value);

/* "4096", "1M", "1 MiB", "1.5gb". All units are powers of 1024. */
bool mscc_parse_bytes(const char *text, int64_t *value);

/* "2.5%", in hundredths. */
bool mscc_parse_percent(const char *text, int64_t *value);

/* "90" (seconds), "500ms", "10 min", "1h", in milliseconds. */
bool mscc_parse_duration(const char *text, int64_t *value);

/* The position of the one name in "a|b|c" that equals `word` or, if allowed, starts with it. */
int mscc_position_in(const char *word, const char *names, bool start_is_enough);

/* How many characters must be added, dropped or changed to turn one word into the other. */
int mscc_edit_distance(const char *first, const char *second);

/* Whether a list such as "eth,ib", "^docker,lo" or "=mlx5_0:1" admits a device and its port: it
 * names prefixes, or after `=` whole names, and after `^` what is left out. An empty list admits
 * all. */
bool mscc_list_admits(const char *list, const char *name, int port);
