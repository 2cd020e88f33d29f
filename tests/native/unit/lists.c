/* Settings that are text, and the lists of devices that they hold. */
#include <string.h>

#include "base/parse.h"
#include "base/pci.h"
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
    CHECK(mscc_list_admits("a::0:0", "a", 1) && !mscc_list_admits("a:2:0:0", "a", 1));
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

/* The first to ask, since the file is read once. */
static void nccls_file_gives_way_to_the_environment_and_that_to_ours(void) {
    static const char text[] =
        "\xef\xbb\xbfNCCL_IB_TC=0x6a\r\n# NCCL_IB_SL=9\n\n NCCL_IB_SL = 3 # lossless\n"
        "export NCCL_IB_TIMEOUT=22\nNCCL_IB_TIMEOUT=23\nNCCL_IB_PKEY=1\nNCCL_IB_RETRY_CNT=many\n"
        "NCCL_IB_GID_INDEX=-2\nNCCL_IB_ADDR_FAMILY=AF_INET6\nNCCL_IB_ADDR_RANGE=\"10.0.0.0/8\"";
    FILE *file = tmpfile();
    CHECK(file && fputs(text, file) >= 0 && fflush(file) == 0);
    setenv("NCCL_CONF_FILE", MSCC_PATH("/proc/self/fd/%d", fileno(file)), 1);
    setenv("NCCL_IB_PKEY", "2", 1);
    mscc_settings read;
    OK(mscc_settings_read((const char *[]){"MSCC_IB_TRAFFIC_CLASS=1", NULL}, &read));
    CHECK(read.ib_traffic_class == 106 && read.ib_service_level == 3 && read.ib_timeout == 22);
    CHECK(read.ib_pkey_index == 2 && read.ib_retries == 6 && read.ib_gid_index == -1);
    CHECK(read.ib_address_family == 1);
    CHECK(strcmp(mscc_setting_text("MSCC_IB_ADDRESS_RANGE"), "10.0.0.0/8") == 0);
    setenv("MSCC_IB_PKEY_INDEX", "3", 1);
    OK(mscc_settings_read(NULL, &read));
    CHECK(read.ib_pkey_index == 3);
    fclose(file);
}

int main(void) {
    nccls_file_gives_way_to_the_environment_and_that_to_ours();
    lists_name_prefixes_whole_names_or_exceptions();
    a_colon_gives_a_port_where_there_are_ports();
    our_variable_wins_unless_it_is_blank("MSCC_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME");
    our_variable_wins_unless_it_is_blank("MSCC_IB_HCA", "NCCL_IB_HCA");
    puts("passed");
    return 0;
}
