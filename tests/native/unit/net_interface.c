/* Prints the network interface for MASTER_ADDR, or the error.
 *
 *   net_interface              only that
 *   net_interface listen       then prints its endpoint in hexadecimal, and waits for a byte
 *   net_interface connect HEX  then sends one there, as to another machine, and prints the address
 */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"
#include "transport/net/endpoint.h"

static void await(int socket, short event) {
    CHECK(poll(&(struct pollfd){socket, event, 0}, 1, 20000) == 1);
}

static void check_options(int socket) {
    int at_once = 0;
    CHECK(getsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &at_once, &(socklen_t){sizeof at_once}) ==
          0);
    CHECK(at_once && fcntl(socket, F_GETFL) & O_NONBLOCK && fcntl(socket, F_GETFD) & FD_CLOEXEC);
}

static void nobody_waits_even_with_no_descriptor_free(int listener) {
    struct rlimit limit;
    uint32_t origin = 0;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1, limit.rlim_max}) == 0);
    CHECK(mscc_tcp_accept(listener, &origin) == -1 && errno == EAGAIN);
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static mscc_status receive_byte(mscc_net_interface *net_interface) {
    int listener = -1;
    OK(mscc_tcp_listen(net_interface, &listener));
    nobody_waits_even_with_no_descriptor_free(listener);
    for (size_t i = 0; i < sizeof net_interface->own; i++)
        printf("%02x", ((uint8_t *)&net_interface->own)[i]);
    puts("");
    fflush(stdout);
    await(listener, POLLIN);
    uint32_t origin = 0;
    const int connection = mscc_tcp_accept(listener, &origin);
    CHECK(connection >= 0);
    check_options(connection);
    await(connection, POLLIN);
    CHECK(read(connection, &(char){0}, 1) == 1);
    return MSCC_OK;
}

static mscc_status send_byte(const mscc_net_interface *net_interface, const char *hex) {
    mscc_endpoint to;
    CHECK(strlen(hex) == 2 * sizeof to);
    for (size_t i = 0; i < sizeof to; i++) {
        ((uint8_t *)&to)[i] = (uint8_t)strtoul((char[]){hex[2 * i], hex[2 * i + 1], 0}, NULL, 16);
    }
    int connection = -1;
    const mscc_status status = mscc_tcp_connect(net_interface, to, false, &connection);
    if (status != MSCC_OK) return status;
    check_options(connection);
    await(connection, POLLOUT);
    CHECK(write(connection, "!", 1) == 1);
    puts(mscc_endpoint_text(net_interface, to, false, (char[MSCC_ENDPOINT_TEXT]){0}));
    return MSCC_OK;
}

int main(int argc, char **argv) {
    mscc_net_interface net_interface;
    mscc_status status = mscc_net_interface_find(NULL, &net_interface);
    if (status == MSCC_OK) {
        printf("%s %s%s%s\n", net_interface.interface,
               mscc_endpoint_text(&net_interface, net_interface.own, true,
                                  (char[MSCC_ENDPOINT_TEXT]){0}),
               net_interface.named ? " named" : "",
               net_interface.own.at_rendezvous ? " at_rendezvous" : "");
        if (argc == 2) status = receive_byte(&net_interface);
        if (argc == 3) status = send_byte(&net_interface, argv[2]);
    }
    if (status != MSCC_OK) puts(mscc_last_error());
    return 0;
}
