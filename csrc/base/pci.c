#include "base/pci.h"

#include <ctype.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const mscc_pci_path mscc_unknown_pci_path = {"", -1, -1};

mscc_line mscc_first_line(const char *path, mscc_line otherwise) {
    FILE *file = fopen(path, "re");
    if (!file) return otherwise;
    mscc_line found;
    if (!fgets(found.text, sizeof found.text, file)) found = otherwise;
    fclose(file);
    return found;
}

size_t mscc_count_matches(const char *pattern) {
    glob_t found;
    const size_t count = glob(pattern, GLOB_NOSORT, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

static int number_in(const char *path) {
    return (int)strtol(mscc_first_line(path, (mscc_line){"-1"}).text, NULL, 10);
}

mscc_pci_path mscc_pci_path_of(const char *sysfs, const char *device) {
    mscc_pci_path pci = mscc_unknown_pci_path;
    char *path = realpath(device, NULL);
    if (!path) return pci;
    const char *devices = strstr(path, "/devices/");
    const char *root = devices ? strstr(devices, "/pci") : NULL;
    if (root) mscc_say(&(mscc_text){pci.path, sizeof pci.path, 0}, "%s/", root + 1);
    pci.numa_node = number_in(MSCC_PATH("%s/numa_node", path));
    /* A socket may have several NUMA nodes. */
    pci.socket = number_in(MSCC_PATH("%s/devices/system/cpu/cpu%d/topology/physical_package_id",
                                     sysfs, number_in(MSCC_PATH("%s/local_cpulist", path))));
    free(path);
    return pci;
}

mscc_pci_path mscc_pci_path_at(const char *sysfs, const char *address) {
    char lower[32] = "";
    for (size_t i = 0; address[i] && i + 1 < sizeof lower; i++) {
        lower[i] = (char)tolower((unsigned char)address[i]);
    }
    return mscc_pci_path_of(sysfs, MSCC_PATH("%s/bus/pci/devices/%s", sysfs, lower));
}
