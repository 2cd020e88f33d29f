#include "tuning/named_files.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mscc.h"

typedef struct finding {
    struct finding *next;
    char *folder;
    char name[];
} finding;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char start[PATH_MAX];
static finding *findings;

__attribute__((constructor)) static void note_start(void) {
    if (!getcwd(start, sizeof start)) *start = '\0';
}

void mscc_set_start_folder(const char *path) {
    pthread_mutex_lock(&lock);
    snprintf(start, sizeof start, "%s", path ? path : "");
    pthread_mutex_unlock(&lock);
}

static bool is_in(const char *folder, const char *name, char path[PATH_MAX]) {
    return folder && *folder && snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX &&
           access(path, F_OK) == 0;
}

/* The newest finding comes first. */
static void remember(const char *name) {
    finding *added = malloc(sizeof *added + strlen(name) + 1);
    if (!added) return;
    *added = (finding){findings, realpath(".", NULL)};
    memcpy(added->name, name, strlen(name) + 1);
    findings = added;
}

/* False if the name will do as it is. */
static bool find_elsewhere(const char *name, char path[PATH_MAX]) {
    const finding *known = findings;
    while (known && strcmp(known->name, name) != 0) known = known->next;
    if (known && is_in(known->folder, name, path)) return true;
    if (access(name, F_OK) != 0) return is_in(start, name, path);
    remember(name);
    return false;
}

const char *mscc_find_named_file(const char *name, size_t length, char path[PATH_MAX]) {
    char given[PATH_MAX];
    snprintf(given, sizeof given, "%.*s", (int)length, name);
    pthread_mutex_lock(&lock);
    if (*given == '/' || !find_elsewhere(given, path)) memcpy(path, given, sizeof given);
    pthread_mutex_unlock(&lock);
    return path;
}
