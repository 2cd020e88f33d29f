#include "nccl/variables.h"

#include <ctype.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_BLOCKS = 128 }; /* that MSCC_MAX_BLOCKS accepts */

static const char *text_of(const char *name) {
    const char *text = getenv(name);
    if (!text) return "";
    while (isspace((unsigned char)*text)) text++;
    return text;
}

static bool is_word(const char *text, const char *word) {
    const size_t length = strlen(word);
    return strncasecmp(text, word, length) == 0 && !isgraph((unsigned char)text[length]);
}

/* The value of MSCC_LOG_LEVEL that NCCL_DEBUG stands for, or NULL. */
static const char *log_level(void) {
    static const char *const levels[][2] = {{"NONE", "error"},      {"ERROR", "error"},
                                            {"VERSION", "warning"}, {"WARN", "warning"},
                                            {"INFO", "info"},       {"TRACE", "debug"}};
    for (size_t i = 0; i < sizeof levels / sizeof *levels; i++) {
        if (is_word(text_of("NCCL_DEBUG"), levels[i][0])) return levels[i][1];
    }
    return NULL;
}

bool nccl_warns(void) {
    const char *level = *text_of("MSCC_LOG_LEVEL") ? text_of("MSCC_LOG_LEVEL") : log_level();
    return !level || !is_word(level, "error");
}

void nccl_introduce(void) {
    static atomic_flag done = ATOMIC_FLAG_INIT;
    if (!log_level() || !nccl_warns() || atomic_flag_test_and_set(&done)) return;
    dprintf(STDERR_FILENO, "[mscc %d] NCCL version %d.%d.%d is served by libmscc %s\n",
            (int)getpid(), NCCL_RELEASE / 10000, NCCL_RELEASE / 100 % 100, NCCL_RELEASE % 100,
            mscc_version());
}

/* NCCL goes on with its default after a bad value, and its programs may depend on that. */
static long long number_of(const char *name, long long least, long long most, long long usual) {
    enum { MEANS_THE_DEFAULT = -2 };
    const char *text = text_of(name);
    char *end = NULL;
    const long long value = strtoll(text, &end, 0);
    while (isspace((unsigned char)*end)) end++;
    if (!*text || value == MEANS_THE_DEFAULT) return usual;
    if (!*end && value >= least && value <= most) return value;
    nccl_complain("%s is \"%.64s\", and is ignored; it must be a whole number from %lld to %lld",
                  name, text, least, most);
    return usual;
}

static void add_default(nccl_config *wanted, const char *setting, const char *value) {
    size_t count = 0;
    while (*wanted->defaults[count]) count++;
    snprintf(wanted->defaults[count], sizeof wanted->defaults[count], "%s=%s", setting, value);
}

static void add_number(nccl_config *wanted, const char *setting, long long value) {
    char text[24];
    snprintf(text, sizeof text, "%lld", value);
    add_default(wanted, setting, text);
}

/* libmscc reads the variables of the fabric itself. */
static void read_numbers(const ncclConfig_t *config, nccl_config *wanted) {
    const long long pair_bytes = number_of("NCCL_BUFFSIZE", 1, 1 << 30, 4 << 20);
    const long long blocks = number_of("NCCL_MAX_CTAS", 1, INT_MAX, config->most_blocks);
    add_number(wanted, "MSCC_PAIR_BYTES", pair_bytes < 4 << 10 ? 4 << 10 : pair_bytes);
    if (blocks > 0)
        add_number(wanted, "MSCC_MAX_BLOCKS", blocks < MOST_BLOCKS ? blocks : MOST_BLOCKS);
    if (config->traffic_class > 0)
        add_number(wanted, "MSCC_IB_TRAFFIC_CLASS", config->traffic_class);
}

static void read_switches(const ncclConfig_t *config, nccl_config *wanted) {
    const char *net = *text_of("NCCL_NET") || !config->net ? text_of("NCCL_NET") : config->net;
    if (is_word(net, "Socket")) {
        add_default(wanted, "MSCC_NET", "tcp");
    } else if (is_word(net, "IB") && !number_of("NCCL_IB_DISABLE", 0, INT_MAX, 0)) {
        add_default(wanted, "MSCC_NET", "verbs");
    }
    if (number_of("NCCL_P2P_DISABLE", 0, INT_MAX, 0))
        add_default(wanted, "MSCC_PEER_ACCESS", "off");
    if (log_level()) add_default(wanted, "MSCC_LOG_LEVEL", log_level());
    wanted->blocking = number_of("NCCL_COMM_BLOCKING", 0, 1, config->blocking != 0);
}

ncclResult_t nccl_read_config(const ncclConfig_t *given, nccl_config *wanted) {
    ncclConfig_t config = {.blocking = NCCL_UNSET, .traffic_class = NCCL_UNSET};
    NCCL_TRY(nccl_read_stamped(&config, sizeof config, given));
    if (config.blocking != NCCL_UNSET && config.blocking != 0 && config.blocking != 1) {
        return nccl_fail(ncclInvalidArgument, "config.blocking is %d; it must be 0 or 1",
                         config.blocking);
    }
    memset(wanted, 0, sizeof *wanted);
    snprintf(wanted->name, sizeof wanted->name, "%s", config.name ? config.name : "");
    snprintf(wanted->address, sizeof wanted->address, "%s", text_of("NCCL_COMM_ID"));
    if (!*text_of("MSCC_HOST_ID"))
        snprintf(wanted->host_id, sizeof wanted->host_id, "%s", text_of("NCCL_HOSTID"));
    read_numbers(&config, wanted);
    read_switches(&config, wanted);
    return ncclSuccess;
}
