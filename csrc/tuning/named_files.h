/* Finds the files that settings name. A program may change its working directory before it creates
 * a group, and a relative path should go on meaning what it meant when the program was started. */
#pragma once

#include <limits.h>
#include <stddef.h>

/* Writes the path to open for the first `length` bytes of `name`: the one that served last time, or
 * else the first that exists in the working directory or the start folder, or else the name. */
const char *mscc_find_named_file(const char *name, size_t length, char path[PATH_MAX]);
