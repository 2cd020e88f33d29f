/* NCCL's topology files. Only the nesting of their `cpu` and `pci` elements matters here. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "transport/net/nic.h"

#define BLANKS " \t\r\n"

/* Where NVIDIA's topology daemon writes one, in a virtual machine. */
static const char daemons_file[] = "/var/run/nvidia-topologyd/virtualTopology.xml";

/* The whole file, or NULL. Zero bytes are dropped, so that one saved as UTF-16 reads alike. */
static char *text_of(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) return NULL;
    char *text = NULL;
    size_t size = 0;
    FILE *copy = open_memstream(&text, &size);
    for (int byte; copy && (byte = getc(file)) != EOF;) {
        if (byte != 0) putc(byte, copy);
    }
    if (copy) fclose(copy);
    fclose(file);
    return text;
}

/* An attribute's value without its quotes, or "". */
static mscc_line attribute_of(const char *tag, const char *name) {
    mscc_line value = {""};
    for (const char *at = tag; (at = strstr(at + 1, name));) {
        if (strchr(BLANKS, at[-1]) &&
            sscanf(at + strlen(name), " = %*1[\"'] %31[^\"' ]", value.text) == 1) {
            break;
        }
    }
    return value;
}

static bool is_named(const char *tag, const char *name) {
    const size_t length = strcspn(tag, BLANKS "/");
    return length == strlen(name) && strncmp(tag, name, length) == 0;
}

static void go_down(mscc_pci_path *place, const char *name) {
    mscc_say(&(mscc_text){place->path, sizeof place->path, strlen(place->path)}, "%s/", name);
}

static void go_up(mscc_pci_path *place) {
    size_t end = strlen(place->path);
    for (end -= end != 0; end > 0 && place->path[end - 1] != '/';) end--;
    place->path[end] = '\0';
}

/* Cuts the next tag out of `*rest`, without its brackets. NULL at the end. */
static char *next_tag(char **rest) {
    char *start = strchr(*rest, '<');
    if (!start) return NULL;
    const char *closer = strncmp(start, "<!--", 4) == 0 ? "-->" : ">";
    char *end = strstr(start, closer);
    if (!end) return NULL;
    *end = '\0';
    *rest = end + strlen(closer);
    return start + 1;
}

static bool find(char *text, const char *address, mscc_pci_path *place) {
    for (char *tag; (tag = next_tag(&text));) {
        if (is_named(tag, "cpu")) {
            const mscc_line node = attribute_of(tag, "numaid");
            place->numa_node = *node.text ? (int)strtol(node.text, NULL, 10) : -1;
            *place->path = '\0';
            go_down(place, mscc_say(MSCC_TEXT(32), "cpu%d", place->numa_node));
        } else if (is_named(tag, "pci")) {
            const mscc_line own = attribute_of(tag, "busid");
            go_down(place, own.text);
            if (strcasecmp(own.text, address) == 0) return true;
            if (tag[strlen(tag) - 1] == '/') go_up(place);
        } else if (*tag == '/' && is_named(tag + 1, "pci")) {
            go_up(place);
        }
    }
    return false;
}

mscc_pci_path mscc_true_place(mscc_pci_path in_sysfs) {
    static atomic_bool warned;
    const char *named = mscc_setting_text("MSCC_TOPO_FILE");
    char *text = text_of(*named ? named : daemons_file);
    if (*named && !(text && strstr(text, "<pci")) && !atomic_exchange(&warned, true)) {
        mscc_log(MSCC_LOG_WARNING, "MSCC_TOPO_FILE (or NCCL_TOPO_FILE) is %s, which %s", named,
                 text ? "lists no PCI device" : "cannot be read");
    }
    mscc_pci_path above = in_sysfs, place = {"", -1, in_sysfs.socket};
    go_up(&above);
    char address[32] = "";
    const bool found = text &&
                       sscanf(in_sysfs.path + strlen(above.path), "%31[^/]", address) == 1 &&
                       find(text, address, &place);
    free(text);
    return found ? place : in_sysfs;
}
