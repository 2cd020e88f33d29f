/* Reads the JSON files that users keep and edit. Every failure names the file, line and column. */
#pragma once

#include <stdbool.h>

#include "base/status.h"

enum { MSCC_LARGEST_FILE = 4 << 20 };

typedef enum mscc_json_kind {
    MSCC_JSON_OBJECT,
    MSCC_JSON_ARRAY,
    MSCC_JSON_STRING,
    MSCC_JSON_WHOLE,
    MSCC_JSON_OTHER, /* true, false, null and other numbers */
} mscc_json_kind;

typedef struct mscc_json {
    mscc_json_kind kind;
    uint32_t line, column, count;
    const char *origin, *key; /* a member has a key */
    const char *text;
    int64_t whole;
    struct mscc_json *first, *next;
} mscc_json;

#define MSCC_FOR_ITEMS(item, parent) \
    for (const mscc_json *item = (parent)->first; (item); (item) = (item)->next)

typedef struct mscc_document {
    const mscc_json *root;
    char *text;
    struct mscc_json_page *pages;
} mscc_document;

/* Both accept only an object whose "format" is `format`, and whose "version" is at most `version`.
 * `origin` and `path` must outlive the document, which must be closed even after a failure. An
 * empty origin leaves locations out of messages. */
mscc_status mscc_document_parse(const char *text, size_t bytes, const char *origin,
                                const char *format, int version, mscc_document *document);
mscc_status mscc_document_read(const char *path, const char *format, int version,
                               mscc_document *document);
void mscc_document_close(mscc_document *document);

void mscc_json_locate_error(const mscc_json *value);
#define mscc_json_fail(value, ...) \
    (mscc_set_error(__VA_ARGS__), mscc_json_locate_error(value), MSCC_ERR_ARGUMENT)

/* Fails unless `value` is an object, each of whose keys is "note" or one of "a|b|c", once. */
mscc_status mscc_json_expect_keys(const mscc_json *value, const char *keys);

/* NULL if there is none. */
const mscc_json *mscc_json_member(const mscc_json *object, const char *key);

#define MSCC_ANY_LENGTH UINT32_MAX

/* These take the member `key` of `value` or, without a key, the value itself. A list has from 1 to
 * `most` items, and a choice gives a position in "a|b|c". */
mscc_status mscc_json_list(const mscc_json *value, const char *key, uint32_t most,
                           const mscc_json **list);
mscc_status mscc_json_string(const mscc_json *value, const char *key, const char **text);
mscc_status mscc_json_choice(const mscc_json *value, const char *key, const char *choices,
                             int *position);
mscc_status mscc_json_whole(const mscc_json *value, const char *key, int least, int most,
                            int *whole);
