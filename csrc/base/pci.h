/* Where a device is in the PCI tree, according to sysfs. */
#pragma once

#include <limits.h>

#include "base/text.h"

typedef struct mscc_pci_path {
    char path[512]; /* from its PCI root down, such as "pci0000:3a/0000:3a:00.0/...", or "" */
    int numa_node;  /* or -1 */
    int socket;     /* of its CPU, or -1 */
} mscc_pci_path;

extern const mscc_pci_path mscc_unknown_pci_path;

/* `sysfs` is "/sys" outside tests. `device` is a folder of it, or a link to one. */
mscc_pci_path mscc_pci_path_of(const char *sysfs, const char *device);

/* `address` is a PCI address in upper or lower case. */
mscc_pci_path mscc_pci_path_at(const char *sysfs, const char *address);

typedef struct mscc_line {
    char text[32];
} mscc_line;

/* The start of a file's first line. */
mscc_line mscc_first_line(const char *path, mscc_line otherwise);

#define MSCC_PATH(...) mscc_say(MSCC_TEXT(PATH_MAX), __VA_ARGS__)

/* How many files a glob pattern names. */
size_t mscc_count_matches(const char *pattern);
