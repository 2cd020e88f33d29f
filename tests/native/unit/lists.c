/* Settings that are text, and the lists of devices that they hold. */
#include <string.h>

#include "base/parse.h"
#include "base/settings.h"
#include "check.h"

static void lists_name_prefixes_whole_names_or_exceptions(void) {
    CHECK(mscc_list_admits("", "eth0", 0) && mscc_list_admits(" ", "eth0", 0));
    CHECK(mscc_list_admits("eth,ib", "eth0", 0) && mscc_list_admits(" eth, ib\r", "ib1", 0));
    CHECK(!mscc_list_admits("eth,ib", "veth0", 0) && !mscc_list_admits("eth,,", "lo", 0));
    CHECK(!mscc_list_admits("eth10", "eth1", 0));
    CHECK(mscc_list_admits("=eth0,eth1", "eth1", 0) && !mscc_list_admits("=eth1", "eth10", 0));
    CHECK(mscc_list_admits("^docker,lo", "eth0", 0) && !mscc_list_admits("^docker,lo", "lo", 0));
    CHECK(mscc_list_admits("^=eth1", "eth10", 0) && !mscc_list_admits("^=eth1", "eth1", 0));
}

static void a_colon_gives_a_port_where_there_are_ports(void) {
    CHECK(mscc_list_admits("mlx5", "mlx5_0", 2) && mscc_list_admits("=a:1,a:2", "a", 2));
    CHECK(!mscc_list_admits("mlx5_0:1", "mlx5_0", 2) && !mscc_list_admits("=a:1", "ab", 1));
    CHECK(mscc_list_admits("^a:1", "a", 2) && !mscc_list_admits("^a:1", "a", 1));
    CHECK(mscc_list_admits("=eth0:1", "eth0:1", 0) && !mscc_list_admits("eth0:1", "eth0", 0));
}

static void our_variable_wins_unless_it_is_blank(const char *ours, const char *theirs) {
    unsetenv(ours);
    unsetenv(theirs);
    CHECK(strcmp(mscc_setting_text(ours), "") == 0);
    setenv(theirs, "theirs", 1);
    CHECK(strcmp(mscc_setting_text(ours), "theirs") == 0);
    setenv(ours, " ", 1);
    CHECK(strcmp(mscc_setting_text(ours), "theirs") == 0);
    setenv(ours, "ours", 1);
    CHECK(strcmp(mscc_setting_text(ours), "ours") == 0);
}

int main(void) {
    lists_name_prefixes_whole_names_or_exceptions();
    a_colon_gives_a_port_where_there_are_ports();
    our_variable_wins_unless_it_is_blank("MSCC_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME");
    our_variable_wins_unless_it_is_blank("MSCC_IB_HCA", "NCCL_IB_HCA");
    puts("passed");
    return 0;
}
