#include "base/nccl_variables.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/parse.h"
#include "base/pci.h"

#define BLANKS " \t\r\n"

typedef struct assignment {
    struct assignment *next;
    char *name, *value;
} assignment;

static assignment *assignments, **end_of_assignments = &assignments;

/* Without the blanks and quotation marks around it. */
static char *bare(char *text) {
    text += strspn(text, BLANKS "\"'");
    for (size_t end = strlen(text); end > 0 && strchr(BLANKS "\"'", text[end - 1]); end--)
        text[end - 1] = '\0';
    return text;
}

static void read_line(char *line) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    if (strncmp(line, byte_order_mark, strlen(byte_order_mark)) == 0)
        line += strlen(byte_order_mark);
    line[strcspn(line, "#")] = '\0';
    assignment *made = strchr(line, '=') ? calloc(1, sizeof *made + strlen(line) + 1) : NULL;
    if (!made) return;
    char *value = memcpy(made + 1, line, strlen(line) + 1);
    made->name = bare(strsep(&value, "="));
    if (strncmp(made->name, "export ", strlen("export ")) == 0)
        made->name = bare(made->name + strlen("export "));
    made->value = bare(value);
    *end_of_assignments = made;
    end_of_assignments = &made->next;
}

static bool read_file(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) return false;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, file) >= 0;) read_line(line);
    free(line);
    fclose(file);
    return true;
}

static void read_files(void) {
    const char *named = getenv("NCCL_CONF_FILE"), *home = getenv("HOME");
    if (!mscc_is_given(named)) {
        if (home) read_file(MSCC_PATH("%s/.nccl.conf", home));
    } else if (!read_file(named)) {
        mscc_log(MSCC_LOG_WARNING, "NCCL_CONF_FILE is %s, which cannot be read", named);
    }
    read_file("/etc/nccl.conf");
}

const char *mscc_nccl_variable(const char *name) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_files);
    const char *text = getenv(name);
    for (const assignment *each = assignments; each && !text; each = each->next) {
        if (strcmp(each->name, name) == 0) text = each->value;
    }
    return mscc_is_given(text) ? text : NULL;
}

bool mscc_parse_nccl_number(const char *text, int64_t *value) {
    char *end = NULL;
    const int64_t number = strtoll(text, &end, 0);
    if (end == text || mscc_is_given(end)) return false;
    *value = number;
    return true;
}
