/* Part of every program that runs under ThreadSanitizer.
 *
 * A rank reuses a buffer once its peer's progress shows that the buffer has arrived. The sanitizer
 * orders a receive after the start of a send, but records the send's reads after its end, and would
 * report a race. Here they are recorded before its start. */
#include <sys/socket.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the sanitizer's and the linker's names */
void __tsan_read_range(void *address, unsigned long bytes);
void AnnotateIgnoreReadsBegin(const char *file, int line);
void AnnotateIgnoreReadsEnd(const char *file, int line);
__typeof__(sendmsg) __real_sendmsg;

ssize_t __wrap_sendmsg(int socket, const struct msghdr *message, int flags) {
    for (size_t i = 0; i < message->msg_iovlen; i++)
        __tsan_read_range(message->msg_iov[i].iov_base, message->msg_iov[i].iov_len);
    AnnotateIgnoreReadsBegin(__FILE__, __LINE__);
    const ssize_t sent = __real_sendmsg(socket, message, flags);
    AnnotateIgnoreReadsEnd(__FILE__, __LINE__);
    return sent;
}
/* NOLINTEND(bugprone-reserved-identifier) */
