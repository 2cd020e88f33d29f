#include "control/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/status.h"
#include "base/system.h"

typedef union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
} rights;

static uint64_t boot_hash;

/* At load, since it takes a descriptor, and is needed to report that there are none left. */
__attribute__((constructor)) static void identify_boot(void) {
    char boot[64] = "";
    const int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (file < 0 || read(file, boot, sizeof boot - 1) <= 0) gethostname(boot, sizeof boot - 1);
    if (file >= 0) close(file);
    boot_hash = mscc_hash(boot);
}

uint64_t mscc_socket_node(void) {
    struct stat network = {0};
    stat("/proc/self/ns/net", &network);
    return boot_hash ^ network.st_ino;
}

static socklen_t address_of(uint64_t name, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    const int length =
        snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "mscc-%016" PRIx64, name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

mscc_status mscc_socket_listen(uint64_t name, int *listener) {
    struct sockaddr_un address;
    const socklen_t length = address_of(name, &address);
    const int made = new_socket();
    if (made < 0) return mscc_fail_errno("create a socket");
    if (bind(made, (struct sockaddr *)&address, length) != 0 || listen(made, SOMAXCONN) != 0) {
        mscc_set_errno_error("listen for peers");
        close(made);
        return MSCC_ERR_SYSTEM;
    }
    *listener = made;
    return MSCC_OK;
}

static struct ucred peer_of(int connection) {
    struct ucred peer = {.uid = (uid_t)-1};
    socklen_t size = sizeof peer;
    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer;
}

int mscc_socket_accept(int listener, pid_t *process) {
    /* Without a free descriptor accept fails even if nobody is waiting, so ask first. */
    if (poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) <= 0) {
        errno = EAGAIN;
        return -1;
    }
    const int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    *process = connection >= 0 ? peer_of(connection).pid : 0;
    return connection;
}

bool mscc_socket_is_from_own_user(int connection) {
    return peer_of(connection).uid == geteuid();
}

mscc_status mscc_socket_connect(uint64_t name, int *connection) {
    struct sockaddr_un address;
    const socklen_t length = address_of(name, &address);
    const int made = new_socket();
    if (made < 0) return mscc_fail_errno("create a socket");
    if (connect(made, (struct sockaddr *)&address, length) == 0) {
        *connection = made;
        return MSCC_OK;
    }
    const int code = errno;
    mscc_set_errno_error("connect to a peer");
    close(made);
    if (code == EAGAIN) return MSCC_ERR_TIMEOUT;
    return code == ECONNREFUSED || code == ENOENT ? MSCC_ERR_PEER : MSCC_ERR_SYSTEM;
}

ssize_t mscc_socket_send(int connection, const void *bytes, size_t size, int descriptor) {
    struct iovec part = {.iov_base = (void *)bytes, .iov_len = size};
    struct msghdr header = {.msg_iov = &part, .msg_iovlen = 1};
    rights control = {.bytes = {0}};
    if (descriptor >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof descriptor);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
        header.msg_control = &control;
        header.msg_controllen = sizeof control;
    }
    return sendmsg(connection, &header, MSG_NOSIGNAL | MSG_DONTWAIT);
}

ssize_t mscc_socket_receive(int connection, void *bytes, size_t capacity, int *descriptor) {
    struct iovec part = {.iov_base = bytes, .iov_len = capacity};
    rights control = {.bytes = {0}};
    struct msghdr header = {.msg_iov = &part,
                            .msg_iovlen = 1,
                            .msg_control = &control,
                            .msg_controllen = CMSG_LEN(sizeof *descriptor)}; /* room for one only */
    const ssize_t size = recvmsg(connection, &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC | MSG_TRUNC);
    *descriptor = -1;
    if (size >= 0 && header.msg_controllen >= CMSG_LEN(sizeof *descriptor) &&
        control.header.cmsg_type == SCM_RIGHTS) {
        memcpy(descriptor, CMSG_DATA(&control.header), sizeof *descriptor);
    }
    return size;
}

static bool *kept; /* by descriptor */
static size_t kept_count;

mscc_status mscc_socket_keep(int connection) {
    if ((size_t)connection >= kept_count) {
        const size_t count = 2 * (size_t)connection + 1;
        bool *more = realloc(kept, count);
        if (!more) {
            mscc_set_errno_error("keep a connection");
            close(connection);
            return MSCC_ERR_SYSTEM;
        }
        memset(more + kept_count, 0, count - kept_count);
        kept = more;
        kept_count = count;
    }
    kept[connection] = true;
    return MSCC_OK;
}

void mscc_socket_close(int connection) {
    kept[connection] = false;
    close(connection);
}

void mscc_socket_close_all(void) {
    for (size_t connection = 0; connection < kept_count; connection++) {
        if (kept[connection]) mscc_socket_close((int)connection);
    }
}
