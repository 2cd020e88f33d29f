/* A user's topology file. */
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"
#include "transport/net/nic.h"

/* Random bytes would never make an element, so the higher ones stand for these. */
static const char *const pieces[] = {"<pci ", "<cpu ", "</pci>", "busid=\"", "numaid='",
                                     "a:1\"", "/>",    ">",      "<!--",     "-->"};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const int descriptor = memfd_create("topology", MFD_CLOEXEC);
    FILE *file = fdopen(descriptor, "w");
    CHECK(file);
    for (size_t i = 0; i < size; i++) {
        CHECK((data[i] < 128 ? putc(data[i], file)
                             : fputs(pieces[data[i] % MSCC_COUNT(pieces)], file)) != EOF);
    }
    fflush(file);
    setenv("MSCC_TOPO_FILE", MSCC_PATH("/proc/self/fd/%d", descriptor), 1);
    const mscc_pci_path place = mscc_true_place((mscc_pci_path){"pci0/a:1/", 0, 3});
    CHECK(place.socket == 3 && memchr(place.path, '\0', sizeof place.path));
    fclose(file);
    return 0;
}
