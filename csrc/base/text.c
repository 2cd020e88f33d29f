#include "base/text.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>

const char *mscc_say(mscc_text *text, const char *format, ...) {
    const size_t room = text->length < text->capacity ? text->capacity - text->length : 0;
    va_list arguments;
    va_start(arguments, format);
    const int added = vsnprintf(room ? text->at + text->length : NULL, room, format, arguments);
    va_end(arguments);
    if (added > 0) text->length += (size_t)added;
    return text->at;
}

void mscc_say_quoted(mscc_text *text, const char *string) {
    mscc_say(text, "\"");
    for (const unsigned char *at = (const unsigned char *)string; *at; at++) {
        const bool is_plain = *at >= ' ' && *at != '"' && *at != '\\';
        mscc_say(text, is_plain ? "%c" : "\\u%04x", *at);
    }
    mscc_say(text, "\"");
}
