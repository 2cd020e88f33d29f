/* Redirects a library's calls of a function that it imports, by rewriting its entries in the global
 * offset table. Other libraries' calls are left alone. */
#pragma once

#include <stdatomic.h>

#include "base/status.h"

/* `library` is the soname of one that has been loaded, or NULL for the program itself. `*original`
 * gets the function that it has been calling. If that is set already it must be the same, since one
 * `hook` can pass calls on to only one. Redirecting twice does no harm. */
mscc_status mscc_redirect_import(const char *library, const char *symbol, void *hook,
                                 _Atomic(void *) *original);
