/* Builds a text piece by piece in a buffer of fixed size. */
#pragma once

#include <stddef.h>

typedef struct mscc_text {
    char *at;
    size_t capacity;
    size_t length; /* of all that was said, even if it did not fit */
} mscc_text;

/* An empty text in a buffer that lasts as long as the enclosing block. */
#define MSCC_TEXT(bytes) (&(mscc_text){(char[bytes]){""}, (bytes), 0})

/* Appends, and returns the whole text. */
const char *mscc_say(mscc_text *text, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Appends `string` as a JSON string, with its quotes. */
void mscc_say_quoted(mscc_text *text, const char *string);
