#include "base/imported_symbols.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __aarch64__
enum { CALL_ENTRY = R_AARCH64_JUMP_SLOT, ADDRESS_ENTRY = R_AARCH64_GLOB_DAT };
#else
enum { CALL_ENTRY = R_X86_64_JUMP_SLOT, ADDRESS_ENTRY = R_X86_64_GLOB_DAT };
#endif

typedef struct object {
    const struct link_map *map;
    uintptr_t read_only_start, read_only_end; /* the pages that are so once it is relocated */
    uintptr_t end;
} object;

typedef struct redirection {
    const char *symbol;
    void *hook, *global; /* the second is what the loader would bind the symbol to */
    _Atomic(void *) *original;
    int entries;
} redirection;

static uintptr_t page_of(uintptr_t address) {
    return address - address % (uintptr_t)getpagesize();
}

static int read_segments(struct dl_phdr_info *info, size_t size, void *argument) {
    (void)size;
    object *self = argument;
    if (info->dlpi_addr != self->map->l_addr || strcmp(info->dlpi_name, self->map->l_name) != 0)
        return 0;
    for (const Elf64_Phdr *each = info->dlpi_phdr; each < info->dlpi_phdr + info->dlpi_phnum;
         each++) {
        const uintptr_t start = info->dlpi_addr + each->p_vaddr;
        if (each->p_type == PT_LOAD) self->end = start + each->p_memsz;
        if (each->p_type != PT_GNU_RELRO) continue;
        self->read_only_start = page_of(start);
        self->read_only_end = page_of(start + each->p_memsz);
    }
    return 1;
}

static uintptr_t value_of(const object *self, Elf64_Sxword tag) {
    const Elf64_Dyn *entry = self->map->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* Some loaders have added the base address, and others have not. */
static const void *table_of(const object *self, Elf64_Sxword tag) {
    const uintptr_t value = value_of(self, tag);
    return (const void *)(value < self->map->l_addr ? value + self->map->l_addr : value);
}

static bool is_within(const object *self, const void *address) {
    return (uintptr_t)address >= self->map->l_addr && (uintptr_t)address < self->end;
}

static mscc_status rewrite(const object *self, _Atomic(void *) *entry, const redirection *task) {
    if (*entry == task->hook) return MSCC_OK;
    /* With lazy binding, an entry leads to a stub of the object's own until its first call. */
    void *target = is_within(self, *entry) ? task->global : *entry;
    if (!target || is_within(self, target) || (*task->original && *task->original != target)) {
        return mscc_fail(MSCC_ERR_UNSUPPORTED, "its %s is not one that can be redirected",
                         task->symbol);
    }
    *task->original = target;
    const uintptr_t page = page_of((uintptr_t)entry);
    const bool is_read_only = page >= self->read_only_start && page < self->read_only_end;
    if (is_read_only && mprotect((void *)page, (size_t)getpagesize(), PROT_READ | PROT_WRITE) != 0)
        return mscc_fail_errno("redirect a function");
    *entry = task->hook;
    if (is_read_only) mprotect((void *)page, (size_t)getpagesize(), PROT_READ);
    return MSCC_OK;
}

static mscc_status rewrite_all(const object *self, Elf64_Sxword table, Elf64_Sxword size,
                               redirection *task) {
    const Elf64_Sym *symbols = table_of(self, DT_SYMTAB);
    const char *names = table_of(self, DT_STRTAB);
    const Elf64_Rela *relocations = table_of(self, table);
    for (size_t i = 0, count = value_of(self, size) / sizeof *relocations; i < count; i++) {
        const uint64_t info = relocations[i].r_info, type = ELF64_R_TYPE(info);
        if ((type != CALL_ENTRY && type != ADDRESS_ENTRY) ||
            strcmp(names + symbols[ELF64_R_SYM(info)].st_name, task->symbol) != 0) {
            continue;
        }
        MSCC_TRY(rewrite(self, (void *)(self->map->l_addr + relocations[i].r_offset), task));
        task->entries++;
    }
    return MSCC_OK;
}

mscc_status mscc_redirect_import(const char *library, const char *symbol, void *hook,
                                 _Atomic(void *) *original) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return mscc_fail(MSCC_ERR_ARGUMENT, "%s has not been loaded", library);
    object self = {0};
    dlinfo(handle, RTLD_DI_LINKMAP, (void *)&self.map);
    dl_iterate_phdr(read_segments, &self);
    redirection task = {symbol, hook, dlsym(RTLD_DEFAULT, symbol), original, 0};
    dlclose(handle);

    pthread_mutex_lock(&lock);
    mscc_status status = rewrite_all(&self, DT_JMPREL, DT_PLTRELSZ, &task);
    if (status == MSCC_OK) status = rewrite_all(&self, DT_RELA, DT_RELASZ, &task);
    pthread_mutex_unlock(&lock);
    if (status != MSCC_OK || task.entries != 0) return status;
    return mscc_fail(MSCC_ERR_UNSUPPORTED, "%s does not import %s", library ?: "the program",
                     symbol);
}
