/* The protocol between the worker and init. rewarm_worker/guest/protocol.py is its other half.
 *
 * A frame is a header and a payload. A payload is a series of fields: numbers (64 bits, signed,
 * little-endian), strings (ended by NUL) and lists (a count, then strings). Snapshots keep their
 * init forever, so numbers are never reused and fields are only appended. */
#pragma once
#include <stdint.h>

#define PROTOCOL_MAGIC "rewarm-init"

enum {
    PROTOCOL_VERSION = 1,
    MAX_REQUEST_BYTES = 2 << 20,
    MAX_RESPONSE_BYTES = 512 << 10,
    MAX_DATA_BYTES = 256 << 10,
    /* Each call starts with these windows for DATA. CREDIT frames replenish them. */
    INPUT_WINDOW = 64 << 10,
    OUTPUT_WINDOW = 1 << 20,
    /* A sandbox may have many tunnels, so each has a smaller window, in both directions. */
    TUNNEL_WINDOW = 256 << 10,
    /* Output is charged this much extra per frame, which bounds the number of queued frames. */
    FRAME_COST = 256,
};

struct __attribute__((packed)) header {
    uint32_t length; /* The size of the payload. */
    uint64_t call;   /* The worker numbers its calls from 1 upwards. */
    uint8_t type;
};

enum frame_type {
    FRAME_HELLO = 1, /* From init: magic, version. */
    FRAME_OPEN,      /* From the worker: an operation and its request. */
    FRAME_DATA,      /* From the worker: bytes. From init: offset, is_stderr, bytes. */
    FRAME_CREDIT,    /* From either: a number of bytes. */
    FRAME_END,       /* From the worker: all input has been sent. */
    FRAME_CANCEL,    /* From the worker: the call is over. */
    FRAME_STARTED,   /* From init: the process or file whose output follows. */
    FRAME_DONE,      /* From init: the result. The call is over. */
    FRAME_ERROR,     /* From init: a cause and an errno. The call is over. */
};

enum operation {
    OP_SET_IDENTITY = 1,
    OP_EXEC,
    OP_START_PROCESS,
    OP_ATTACH_PROCESS,
    OP_WRITE_PROCESS,
    OP_RESIZE_PROCESS,
    OP_SIGNAL_PROCESS,
    OP_LIST_PROCESSES,
    OP_WRITE_FILE,
    OP_READ_FILE,
    OP_LIST_FILES,
    OP_STAT_FILE,
    OP_MAKE_DIRECTORY,
    OP_MOVE_FILE,
    OP_REMOVE_FILE,
    OP_PING,
    OP_EVICT_PROC_CACHE,
    OP_START_COMMAND,
    OP_CONNECT,
    OP_COUNT,
};

/* What an error is about. Init sends no text: the worker writes the message. */
enum cause {
    CAUSE_NONE,
    CAUSE_UNSUPPORTED,
    CAUSE_SYSTEM,
    CAUSE_FILE,
    CAUSE_NOT_REGULAR,
    CAUSE_PROGRAM,
    CAUSE_WORKING_DIR,
    CAUSE_USER,
    CAUSE_NO_PROCESS,
    CAUSE_TOO_MANY_PROCESSES,
    CAUSE_STDIN_CLOSED,
    CAUSE_NO_TERMINAL,
    CAUSE_OFFSET,
    CAUSE_PORT_CLOSED,
};
