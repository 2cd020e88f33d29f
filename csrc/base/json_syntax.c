/* From a file's bytes to a tree of values. */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json.h"
#include "base/text.h"

enum { DEEPEST = 16, PAGE_VALUES = 512, MOST_VALUES = 1 << 19 };

typedef struct mscc_json_page {
    struct mscc_json_page *next;
    mscc_json values[PAGE_VALUES];
} mscc_json_page;

typedef struct reader {
    mscc_document *document;
    const char *origin;
    char *at, *line_start; /* the text ends in a zero */
    const char *end;
    uint32_t line, values;
} reader;

static mscc_json here(const reader *self) {
    return (mscc_json){.origin = self->origin,
                       .line = self->line,
                       .column = (uint32_t)(self->at - self->line_start) + 1};
}

static mscc_status expected(const reader *self, const char *what) {
    const mscc_json place = here(self);
    if (self->at == self->end) return mscc_json_fail(&place, "the file ends before %s", what);
    if (isgraph((unsigned char)*self->at) && !(*self->at & 0x80))
        return mscc_json_fail(&place, "%s should be here, not '%c'", what, *self->at);
    return mscc_json_fail(&place, "%s should be here, not the byte 0x%02x", what,
                          (unsigned char)*self->at);
}

static void skip_blanks(reader *self) {
    for (; *self->at && strchr(" \t\r\n", *self->at); self->at++) {
        if (*self->at != '\n' && (*self->at != '\r' || self->at[1] == '\n')) continue;
        self->line++;
        self->line_start = self->at + 1;
    }
}

static bool takes(reader *self, const char *token) {
    const bool matches = strncmp(self->at, token, strlen(token)) == 0;
    if (matches) self->at += strlen(token);
    return matches;
}

static bool takes_code_unit(reader *self, uint32_t *unit) {
    char digits[5] = "";
    if (!takes(self, "\\u") || strspn(self->at, "0123456789abcdefABCDEF") < 4) return false;
    *unit = (uint32_t)strtoul(memcpy(digits, self->at, 4), NULL, 16);
    self->at += 4;
    return true;
}

/* Writes UTF-8, which is never longer than the escape. */
static bool unescape(reader *self, char **out) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = self->at[1] ? strchr(letters, self->at[1]) : NULL;
    uint32_t point = 0, low = 0;
    if (letter) {
        self->at += 2;
        point = (uint32_t)meanings[letter - letters];
    } else if (!takes_code_unit(self, &point) || point == 0) {
        return false;
    } else if (point >> 10 == 0xd800 >> 10) {
        if (!takes_code_unit(self, &low)) return false;
        point = 0x10000 + ((point & 0x3ff) << 10 | (low & 0x3ff));
    }
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *(*out)++ = (char)(more == 0 ? point : 0xff80u >> more | point >> 6 * more);
    while (more-- > 0) *(*out)++ = (char)(0x80 | (point >> 6 * more & 0x3f));
    return true;
}

static mscc_status read_string(reader *self, const char **text) {
    if (!takes(self, "\"")) return expected(self, "a string in double quotes");
    char *out = self->at;
    for (*text = out; !takes(self, "\"");) {
        if ((unsigned char)*self->at < ' ') return expected(self, "the end of a string");
        if (*self->at != '\\') {
            *out++ = *self->at++;
        } else if (!unescape(self, &out)) {
            return expected(self, "a valid escape");
        }
    }
    *out = '\0';
    return MSCC_OK;
}

static mscc_status read_digits(reader *self) {
    if (!isdigit((unsigned char)*self->at)) return expected(self, "a digit");
    self->at += strspn(self->at, "0123456789");
    return MSCC_OK;
}

static mscc_status read_number(reader *self, mscc_json *value) {
    const char *first = self->at + (*self->at == '-');
    if (!isdigit((unsigned char)*first)) return expected(self, "a value");
    if (*first == '0' && isdigit((unsigned char)first[1]))
        return expected(self, "a number without a leading zero");
    value->kind = MSCC_JSON_WHOLE;
    value->whole = strtoll(self->at, &self->at, 10);
    if (takes(self, ".")) {
        const char *past_zeros = self->at + strspn(self->at, "0");
        MSCC_TRY(read_digits(self));
        if (self->at != past_zeros) value->kind = MSCC_JSON_OTHER;
    }
    if (!takes(self, "e") && !takes(self, "E")) return MSCC_OK;
    value->kind = MSCC_JSON_OTHER;
    self->at += *self->at == '+' || *self->at == '-';
    return read_digits(self);
}

static mscc_status new_value(reader *self, mscc_json **value) {
    const mscc_json place = here(self);
    if (self->values == MOST_VALUES)
        return mscc_json_fail(&place, "a file may have at most %d values", MOST_VALUES);
    if (self->values % PAGE_VALUES == 0) {
        mscc_json_page *page = malloc(sizeof *page);
        if (!page) return mscc_fail_errno("read a file");
        page->next = self->document->pages;
        self->document->pages = page;
    }
    *value = &self->document->pages->values[self->values++ % PAGE_VALUES];
    **value = place;
    return MSCC_OK;
}

static mscc_status read_value(reader *self, int depth, mscc_json **out);

static mscc_status read_items(reader *self, int depth, mscc_json *parent) {
    const bool is_object = parent->kind == MSCC_JSON_OBJECT;
    const char *closer = is_object ? "}" : "]";
    if (depth == DEEPEST) return mscc_json_fail(parent, "this is nested too deeply");
    skip_blanks(self);
    if (takes(self, closer)) return MSCC_OK;
    for (mscc_json **last = &parent->first;; last = &(*last)->next) {
        const char *key = NULL;
        skip_blanks(self);
        if (is_object) MSCC_TRY(read_string(self, &key));
        skip_blanks(self);
        if (is_object && !takes(self, ":")) return expected(self, "a colon");
        MSCC_TRY(read_value(self, depth + 1, last));
        (*last)->key = key;
        parent->count++;
        skip_blanks(self);
        if (takes(self, closer)) return MSCC_OK;
        if (!takes(self, ",")) return expected(self, is_object ? "a comma or }" : "a comma or ]");
    }
}

static mscc_status read_value(reader *self, int depth, mscc_json **out) {
    skip_blanks(self);
    MSCC_TRY(new_value(self, out));
    mscc_json *value = *out;
    if (takes(self, "{") || takes(self, "[")) {
        value->kind = self->at[-1] == '{' ? MSCC_JSON_OBJECT : MSCC_JSON_ARRAY;
        return read_items(self, depth, value);
    }
    value->kind = *self->at == '"' ? MSCC_JSON_STRING : MSCC_JSON_OTHER;
    if (value->kind == MSCC_JSON_STRING) return read_string(self, &value->text);
    if (takes(self, "true") || takes(self, "false") || takes(self, "null")) return MSCC_OK;
    return read_number(self, value);
}

/* The version comes before all else, since a newer file may differ in any other way. */
static mscc_status check_heading(const mscc_json *root, const char *format, int newest) {
    const mscc_json *said = mscc_json_member(root, "format");
    int version = 0;
    if (!said || !said->text || strcmp(said->text, format) != 0)
        return mscc_json_fail(said ? said : root, "this should have \"format\": \"%s\"", format);
    MSCC_TRY(mscc_json_whole(root, "version", 1, INT32_MAX, &version));
    if (version <= newest) return MSCC_OK;
    return mscc_json_fail(mscc_json_member(root, "version"),
                          "this is version %d, but libmscc " MSCC_VERSION
                          " reads up to version %d; upgrade torch_mscc",
                          version, newest);
}

/* The document has the text already. */
static mscc_status parse(size_t bytes, const char *origin, const char *format, int version,
                         mscc_document *document) {
    char *text = document->text;
    reader self = {document, origin, text, text, text + bytes, 1, 0};
    mscc_json *root = NULL;
    if (takes(&self, "\xff\xfe") || takes(&self, "\xfe\xff"))
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s is in UTF-16; save it as UTF-8", origin);
    if (takes(&self, "\xef\xbb\xbf")) self.line_start = self.at;
    MSCC_TRY(read_value(&self, 0, &root));
    skip_blanks(&self);
    if (self.at != self.end) return expected(&self, "the end of the file");
    document->root = root;
    return check_heading(root, format, version);
}

static mscc_status make_room(size_t bytes, const char *origin, mscc_document *document) {
    if (bytes > MSCC_LARGEST_FILE) {
        return mscc_fail(MSCC_ERR_ARGUMENT, "%s has %zu bytes, and may have at most %d MiB",
                         *origin ? origin : "the text", bytes, MSCC_LARGEST_FILE >> 20);
    }
    document->text = calloc(bytes + 1, 1);
    return document->text ? MSCC_OK : mscc_fail_errno("read a file");
}

mscc_status mscc_document_parse(const char *text, size_t bytes, const char *origin,
                                const char *format, int version, mscc_document *document) {
    *document = (mscc_document){0};
    MSCC_TRY(make_room(bytes, origin, document));
    memcpy(document->text, text, bytes);
    return parse(bytes, origin, format, version, document);
}

static mscc_status cannot_read(const char *path) {
    mscc_set_errno_error(mscc_say(MSCC_TEXT(1024), "read %s", path));
    return MSCC_ERR_ARGUMENT;
}

static mscc_status slurp(int file, const char *path, mscc_document *document, size_t *bytes) {
    struct stat about;
    if (file < 0 || fstat(file, &about) != 0) return cannot_read(path);
    if (!S_ISREG(about.st_mode)) return mscc_fail(MSCC_ERR_ARGUMENT, "%s is not a file", path);
    MSCC_TRY(make_room((size_t)about.st_size, path, document));
    for (ssize_t got = 1; got != 0 && *bytes < (size_t)about.st_size; *bytes += (size_t)got) {
        got = TEMP_FAILURE_RETRY(read(file, document->text + *bytes, about.st_size - *bytes));
        if (got < 0) return cannot_read(path);
    }
    return MSCC_OK;
}

mscc_status mscc_document_read(const char *path, const char *format, int version,
                               mscc_document *document) {
    size_t bytes = 0;
    *document = (mscc_document){0};
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* it may be a pipe */
    const mscc_status status = slurp(file, path, document, &bytes);
    if (file >= 0) close(file);
    return status == MSCC_OK ? parse(bytes, path, format, version, document) : status;
}

void mscc_document_close(mscc_document *document) {
    for (mscc_json_page *page; (page = document->pages); free(page)) document->pages = page->next;
    free(document->text);
    *document = (mscc_document){0};
}
