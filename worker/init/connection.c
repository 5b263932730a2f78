/* The worker's connection: frames in, frames out, and the calls that they belong to.
 *
 * There is one connection. A new one replaces it, so nothing that a dead worker left behind can
 * hold up its successor. */
#include "init.h"

enum {
    MAX_CALLS = 2048,
    READ_BYTES = 256 << 10,
    /* Output stops at this backlog, so that a short call never queues far behind a long one. */
    DATA_BACKLOG_BYTES = 256 << 10,
    /* Requests wait at this backlog, which only a worker that does not read can cause. */
    MAX_BACKLOG_BYTES = 2 << 20,
};

static void open_ping(struct call *call, struct reader *request) {
    (void)request;
    finish_call(call);
}

static const struct handler ping_handler = {.open = open_ping};

static const struct handler *const handlers[OP_COUNT] = {
    [OP_SET_IDENTITY] = &set_identity_handler,
    [OP_EXEC] = &exec_handler,
    [OP_START_PROCESS] = &start_process_handler,
    [OP_ATTACH_PROCESS] = &attach_process_handler,
    [OP_WRITE_PROCESS] = &write_process_handler,
    [OP_RESIZE_PROCESS] = &resize_process_handler,
    [OP_SIGNAL_PROCESS] = &signal_process_handler,
    [OP_LIST_PROCESSES] = &list_processes_handler,
    [OP_WRITE_FILE] = &write_file_handler,
    [OP_READ_FILE] = &read_file_handler,
    [OP_LIST_FILES] = &list_files_handler,
    [OP_STAT_FILE] = &stat_file_handler,
    [OP_MAKE_DIRECTORY] = &make_directory_handler,
    [OP_MOVE_FILE] = &move_file_handler,
    [OP_REMOVE_FILE] = &remove_file_handler,
    [OP_PING] = &ping_handler,
    [OP_EVICT_PROC_CACHE] = &evict_proc_cache_handler,
    [OP_START_COMMAND] = &start_command_handler,
    [OP_CONNECT] = &connect_handler,
};

struct call *calls;
static int call_count;
static int from_worker = -1, to_worker = -1;
static struct buffer incoming, outgoing;
static size_t frame_position; /* Of the frame being built, from the start of `outgoing`. */

/* Start a frame, and return the buffer for its fields. DONE and ERROR end the call. */
struct buffer *begin_frame(struct call *call, enum frame_type type) {
    frame_position = buffer_size(&outgoing);
    put_bytes(&outgoing, &(struct header){0, call ? call->id : 0, type}, sizeof(struct header));
    if (type == FRAME_DONE || type == FRAME_ERROR)
        call->is_over = true;
    return &outgoing;
}

void end_frame(void) {
    struct header *header = (struct header *)(outgoing.data + outgoing.start + frame_position);
    header->length = buffer_size(&outgoing) - frame_position - sizeof *header;
    wake_in(0); /* One call's progress may unblock a process or another call. */
}

/* Return how many bytes the call may send in its next DATA frame. */
int64_t output_allowance(const struct call *call) {
    if (buffer_size(&outgoing) >= DATA_BACKLOG_BYTES)
        return 0;
    return MAX(0, MIN(call->output_window - FRAME_COST, MAX_DATA_BYTES));
}

/* Send the output at the call's offset, and advance that. */
void send_data(struct call *call, bool is_stderr, const char *data, size_t size) {
    struct buffer *frame = begin_frame(call, FRAME_DATA);
    put_number(frame, call->offset);
    put_number(frame, is_stderr);
    put_bytes(frame, data, size);
    end_frame();
    call->offset += size;
    call->output_window -= size + FRAME_COST;
}

void grant_input(struct call *call, int64_t size) {
    if (size <= 0 || call->has_all_input)
        return;
    call->input_window += size;
    put_number(begin_frame(call, FRAME_CREDIT), size);
    end_frame();
}

void finish_call(struct call *call) {
    begin_frame(call, FRAME_DONE);
    end_frame();
}

void fail_call(struct call *call, enum cause cause, int error) {
    struct buffer *frame = begin_frame(call, FRAME_ERROR);
    put_number(frame, cause);
    put_number(frame, error);
    end_frame();
}

static void remove_call(struct call **link) {
    struct call *call = *link;
    *link = call->next;
    if (call->handler && call->handler->close)
        call->handler->close(call);
    buffer_free(&call->input);
    free(call->state);
    free(call);
    call_count--;
    wake_in(0);
}

/* Cancel every call, and close the connection, if there is one. */
void end_connection(void) {
    while (calls)
        remove_call(&calls);
    buffer_free(&incoming);
    buffer_free(&outgoing);
    close_fd(&from_worker);
    close_fd(&to_worker);
    end_bridge();
}

void start_connection(int input, int output) {
    end_connection();
    fcntl(from_worker = input, F_SETFL, O_NONBLOCK);
    fcntl(to_worker = output, F_SETFL, O_NONBLOCK);
    struct buffer *frame = begin_frame(NULL, FRAME_HELLO);
    put_string(frame, PROTOCOL_MAGIC);
    put_number(frame, PROTOCOL_VERSION);
    end_frame();
}

static void open_call(struct call **link, uint64_t id, struct reader *request) {
    struct call *call = *link = NEW(struct call);
    *call = (struct call){.id = id, .input_window = INPUT_WINDOW, .output_window = OUTPUT_WINDOW};
    call_count++;
    int64_t operation = take_number(request);
    if (operation <= 0 || operation >= OP_COUNT)
        fail_call(call, CAUSE_UNSUPPORTED, 0);
    else if (call_count > MAX_CALLS ||
             (handlers[operation]->needs_descriptors && !has_spare_descriptors()))
        fail_call(call, CAUSE_SYSTEM, EMFILE);
    else
        (call->handler = handlers[operation])->open(call, request);
}

/* Act on a frame, and return false if it breaks the protocol. */
static bool handle_frame(const struct header *header, struct reader *payload) {
    struct call **link = &calls;
    while (*link && (*link)->id != header->call)
        link = &(*link)->next;
    struct call *call = *link;
    if (!call && header->type != FRAME_OPEN)
        return true; /* The call ended while this frame was on its way. */

    switch (header->type) {
    case FRAME_OPEN:
        if (call)
            return false;
        open_call(link, header->call, payload);
        break;
    case FRAME_DATA:
        if (call->has_all_input || (call->input_window -= header->length) < 0)
            return false;
        put_bytes(&call->input, payload->next, header->length);
        break;
    case FRAME_CREDIT: {
        int64_t size = take_number(payload);
        if (size < 0 || size > OUTPUT_WINDOW - call->output_window)
            return false;
        call->output_window += size;
        break;
    }
    case FRAME_END:
        call->has_all_input = true;
        break;
    case FRAME_CANCEL:
        call->is_over = true;
        break;
    default:
        return false;
    }
    if ((*link)->is_over)
        remove_call(link);
    return !payload->is_malformed;
}

static bool handle_frames(void) {
    struct header header;
    while (buffer_size(&incoming) >= sizeof header && buffer_size(&outgoing) < MAX_BACKLOG_BYTES) {
        memcpy(&header, incoming.data + incoming.start, sizeof header);
        if (header.length > MAX_REQUEST_BYTES)
            return false;
        if (buffer_size(&incoming) < sizeof header + header.length)
            break;
        char *payload = incoming.data + incoming.start + sizeof header;
        incoming.start += sizeof header + header.length;
        if (!handle_frame(&header, &(struct reader){payload, payload + header.length, false}))
            return false;
    }
    return true;
}

void receive_frames(void) {
    if (from_worker < 0 || buffer_size(&outgoing) >= MAX_BACKLOG_BYTES)
        return;
    bool is_open = true;
    if (is_ready(from_worker) &&
        buffer_size(&incoming) < MAX_REQUEST_BYTES + sizeof(struct header)) {
        ssize_t count = buffer_read(&incoming, from_worker, READ_BYTES);
        is_open = count > 0 || (count < 0 && should_retry());
    }
    if (!is_open || !handle_frames())
        end_connection();
}

void step_calls(void) {
    bool had_space = buffer_size(&outgoing) < DATA_BACKLOG_BYTES;
    struct call **link = &calls;
    while (*link) {
        if (buffer_size(&outgoing) < MAX_BACKLOG_BYTES)
            (*link)->handler->step(*link);
        if ((*link)->is_over)
            remove_call(link);
        else
            link = &(*link)->next;
    }
    /* The first call has the first claim on the backlog, so it goes last next time. */
    if (had_space && calls && calls->next) {
        struct call *first = *link = calls;
        calls = first->next;
        first->next = NULL;
    }
}

void send_frames(void) {
    if (buffer_size(&outgoing)) {
        if (buffer_write(&outgoing, to_worker) > 0)
            wake_in(0);
        else if (!should_retry())
            end_connection();
    }
    size_t backlog = buffer_size(&outgoing);
    if (from_worker >= 0 && backlog < MAX_BACKLOG_BYTES)
        watch(from_worker, POLLIN);
    if (backlog)
        watch(to_worker, POLLOUT);
}
