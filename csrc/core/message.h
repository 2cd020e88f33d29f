/* What the processes of a node say to each other, one message to a datagram. Both ends run on one
 * machine, so integers are in its byte order. No struct has hidden padding. */
#pragma once

#include "base/settings.h"
#include "base/status.h"
#include "kernels/call.h"
#include "transport/transport.h"

enum { MSCC_WIRE_VERSION = 2, MSCC_SECRET_BYTES = 16, MSCC_PARCEL_BYTES = 64 };

/* How to reach a process's service thread, and be let in. */
typedef struct mscc_address {
    uint64_t node;    /* processes with the same one can connect to each other */
    uint64_t process; /* random; names the socket */
    unsigned char secret[MSCC_SECRET_BYTES];
} mscc_address;

/* What a rank tells the others when it joins. */
typedef struct mscc_card {
    mscc_address address;
    uint64_t comm; /* its communicator's id */
    char version[16];
    int64_t job_rank;
    mscc_settings settings;
} mscc_card;

/* A failure, as it travels. */
typedef struct mscc_verdict {
    uint64_t status;
    char text[MSCC_MESSAGE_BYTES];
} mscc_verdict;

typedef struct mscc_hello {
    unsigned char secret[MSCC_SECRET_BYTES];
} mscc_hello;

typedef struct mscc_join {
    uint64_t world;
    mscc_card card;
} mscc_join;

typedef struct mscc_roster {
    mscc_card cards[MSCC_MAX_RANKS];
} mscc_roster;

typedef struct mscc_parcel {
    uint64_t topic;
    unsigned char bytes[MSCC_PARCEL_BYTES];
} mscc_parcel;

typedef struct mscc_loan {
    uint64_t ref;
    uint64_t process, comm; /* the owner's */
    mscc_handle handle;
} mscc_loan;

typedef struct mscc_receipt {
    uint64_t ref;
    uint64_t address; /* 0: it could not be mapped */
    uint64_t fresh;   /* 1: a new mapping, for which a CLOSED will follow some day */
} mscc_receipt;

/*  kind      body          field */
#define MSCC_MESSAGES(X)                                                                          \
    X(HELLO, mscc_hello, hello)       /* first on every connection */                             \
    X(WELCOME, uint64_t, welcome)     /* the answer, with the descriptor of a journal */          \
    X(JOIN, mscc_join, join)          /* to the process that hosts a meeting */                   \
    X(PRESENT, uint64_t, present)     /* from it: a mask of the ranks so far */                   \
    X(ROSTER, mscc_roster, roster)    /* from it: everyone has come */                            \
    X(UNKNOWN, uint64_t, unknown)     /* from it: there is no such meeting */                     \
    X(CANCEL, mscc_verdict, cancel)   /* to or from it: the meeting has failed */                 \
    X(PARCEL, mscc_parcel, parcel)    /* set-up data between ranks, maybe with a descriptor */    \
    X(VERDICT, mscc_verdict, verdict) /* the communicator has failed */                           \
    X(LEAVE, uint64_t, aborted)       /* the sender destroyed its communicator, or aborted it */  \
    X(MAP, mscc_loan, loan)           /* please map this allocation */                            \
    X(MAPPED, mscc_receipt, receipt)  /* the answer */                                            \
    X(FREED, uint64_t, freed)         /* the ref of an allocation that is no more */              \
    X(CLOSED, uint64_t, closed)       /* the ref of an allocation that the sender has unmapped */ \
    X(SWEEP, uint64_t, sweep)         /* please look for freed allocations now */                 \
    X(SWEPT, uint64_t, swept)         /* the answer, after any FREED */

typedef enum mscc_kind {
#define MSCC_KIND(kind, body, field) MSCC_##kind,
    MSCC_MESSAGES(MSCC_KIND)
#undef MSCC_KIND
        MSCC_KINDS
} mscc_kind;

typedef struct mscc_message {
    uint16_t version, kind;
    uint32_t from; /* a rank */
    uint64_t to;   /* the id of a communicator, or of a meeting */
    union {
#define MSCC_BODY(kind, body, field) body field;
        MSCC_MESSAGES(MSCC_BODY)
#undef MSCC_BODY
    };
} mscc_message;

/* A VERDICT or a CANCEL. */
mscc_message mscc_message_of_failure(mscc_kind kind, mscc_status status, const char *text);

/* How many bytes of a message of this kind travel. */
size_t mscc_message_size(mscc_kind kind);

/* Whether the `bytes` bytes that arrived are a message that a handler can rely on: a known kind of
 * the right size, ranks in range, and texts that end. */
bool mscc_message_is_sound(const mscc_message *message, size_t bytes);
bool mscc_verdict_is_sound(const mscc_verdict *verdict);
