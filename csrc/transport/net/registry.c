#include "transport/net/net.h"

#include <string.h>

const mscc_net *const mscc_nets[MSCC_NETS] = {
#define MSCC_NET(name) &mscc_##name,
#include "base/nets.def"
#undef MSCC_NET
};

int mscc_net_index(const char *name) {
    int index = 0;
    while (index < MSCC_NETS && strcmp(mscc_nets[index]->name, name) != 0) index++;
    return index;
}
