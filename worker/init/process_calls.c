/* The calls on processes. An exec is a process that is tied to the call that reads its output. */
#include "init.h"

struct exec {
    bool is_announced;
};

struct input {
    bool closes, ends_line;
};

static void put_process(struct buffer *frame, const struct process *process) {
    put_string(frame, process->id);
    put_string(frame, process->command_line);
    put_number(frame, process->pid);
    put_number(frame, process->has_tty);
    put_number(frame, process->start_time.tv_sec);
    put_number(frame, process->start_time.tv_nsec);
    put_number(frame, process->kill_rounds && !process->has_ended ? -1 : process->exit_code);
    put_number(frame, process->timed_out);
}

static void send_process(struct call *call, enum frame_type type) {
    put_process(begin_frame(call, type), call->process);
    end_frame();
}

static bool is_spawned(const struct process *process) {
    return process->status_fd < 0 && !process->failure.cause;
}

/* Bind the call to the process that its request names, or fail it. */
static struct process *take_process(struct call *call, struct reader *request) {
    const char *id = take_string(request);
    for (struct process *process = processes; process; process = process->next)
        if (is_spawned(process) && !strcmp(process->id, id))
            return call->process = process;
    fail_call(call, CAUSE_NO_PROCESS, 0);
    return NULL;
}

static struct process *find_by_request_id(const char *request_id) {
    for (struct process *process = processes; process && *request_id; process = process->next)
        if (!process->failure.cause && !strcmp(process->request_id, request_id))
            return process;
    return NULL;
}

static void open_start(struct call *call, struct reader *request) {
    const char *id = take_string(request), *request_id = take_string(request);
    const char *command_line = take_string(request);
    struct command command = {0};
    command.arguments = take_list(request);
    command.environment = take_list(request);
    command.working_dir = take_string(request);
    command.user = take_string(request);
    int64_t timeout_ms = take_number(request), keeps_stdin = take_number(request);
    int rows = take_number(request), columns = take_number(request);
    command.has_tty = rows > 0;

    struct failure failure = {CAUSE_UNSUPPORTED, 0};
    struct process *process = find_by_request_id(request_id);
    if (!process && !request->is_malformed && command.arguments[0] &&
        (process = start_process(&command, rows, columns, &failure))) {
        process->id = format("%.64s", id);
        process->request_id = format("%.256s", request_id);
        process->command_line = format("%.1024s", command_line);
        process->is_exec = call->handler == &exec_handler;
        if (timeout_ms > 0)
            process->deadline = running_time() + MIN(timeout_ms, INT64_MAX / 2);
        if (!keeps_stdin)
            close_fd(&process->streams.input);
    }
    free(command.arguments);
    free(command.environment);
    if (!(call->process = process))
        fail_call(call, failure.cause, failure.error);
}

/* Return whether the program runs or has run. Fail the call if it could not be started. */
static bool has_started(struct call *call) {
    const struct failure *failure = &call->process->failure;
    if (failure->cause)
        fail_call(call, failure->cause, failure->error);
    return is_spawned(call->process);
}

static void step_start(struct call *call) {
    if (has_started(call))
        send_process(call, FRAME_DONE);
}

static void open_attach(struct call *call, struct reader *request) {
    if (!take_process(call, request))
        return;
    call->offset = take_number(request);
    if (call->offset < 0 || call->offset > call->process->output.end)
        fail_call(call, CAUSE_OFFSET, 0);
}

static void step_attach(struct call *call) {
    const struct ring *ring = &call->process->output;
    if (call->process->hold_time)
        wake_in(0);
    call->process->hold_time = 0;
    call->offset = MAX(call->offset, ring->start);
    for (int64_t size; call->offset < ring->end && (size = output_allowance(call));) {
        bool is_stderr;
        size = ring_peek(ring, call->offset, size, &is_stderr);
        send_data(call, is_stderr, ring->data + call->offset % ring->capacity, size);
    }
    if (call->offset == ring->end && call->process->has_ended) {
        struct buffer *frame = begin_frame(call, FRAME_DONE);
        put_process(frame, call->process);
        put_number(frame, ring->end);
        end_frame();
    }
}

static void open_exec(struct call *call, struct reader *request) {
    call->state = NEW(struct exec);
    open_start(call, request);
}

static void step_exec(struct call *call) {
    struct exec *exec = call->state;
    if (!has_started(call))
        return;
    if (!exec->is_announced)
        send_process(call, FRAME_STARTED);
    exec->is_announced = true;
    step_attach(call);
}

static void close_exec(struct call *call) {
    if (call->process && call->process->exit_code < 0 && !call->process->failure.cause)
        kill_process(call->process);
}

bool is_reading_output(const struct call *call) {
    return call->handler == &exec_handler || call->handler == &attach_process_handler;
}

static void open_write(struct call *call, struct reader *request) {
    struct input *input = call->state = NEW(struct input);
    if (take_process(call, request))
        input->closes = take_number(request);
}

/* Writes to one process take turns in the order of their calls, so they never interleave. */
static bool has_earlier_write(const struct call *call) {
    for (const struct call *other = calls; other; other = other->next)
        if (other->handler == call->handler && other->process == call->process &&
            other->id < call->id)
            return true;
    return false;
}

static void step_write(struct call *call) {
    struct input *input = call->state;
    struct buffer *pending = &call->input;
    struct streams *streams = &call->process->streams;
    int *fd = &streams->input;
    if (has_earlier_write(call))
        return;
    if (buffer_size(pending)) {
        send_owed_end_of_file(streams, false);
        streams->last_input = pending->data[pending->end - 1];
    }
    if (call->has_all_input && input->closes && call->process->has_tty && *fd >= 0) {
        input->ends_line = queue_end_of_file(streams, pending);
        input->closes = false;
    }
    if (buffer_size(pending)) {
        ssize_t count = *fd < 0 ? -1 : buffer_write(pending, *fd);
        if (*fd < 0 || (count < 0 && !should_retry())) {
            close_fd(fd);
            fail_call(call, CAUSE_STDIN_CLOSED, 0);
            return;
        }
        grant_input(call, count);
    }
    if (buffer_size(pending)) {
        watch(*fd, POLLOUT);
    } else if (call->has_all_input) {
        if (input->closes)
            close_fd(fd);
        streams->owes_end_of_file |= input->ends_line;
        send_owed_end_of_file(streams, true);
        finish_call(call);
    }
}

static void open_resize(struct call *call, struct reader *request) {
    struct process *process = take_process(call, request);
    int rows = take_number(request), columns = take_number(request);
    if (!process)
        return;
    if (!process->has_tty)
        fail_call(call, CAUSE_NO_TERMINAL, 0);
    else if (process->exit_code >= 0 ||
             resize_terminal(&process->streams, process->pid, rows, columns))
        finish_call(call);
    else
        fail_call(call, CAUSE_SYSTEM, errno);
}

static void open_signal(struct call *call, struct reader *request) {
    struct process *process = take_process(call, request);
    int number = take_number(request);
    if (process && number == SIGKILL)
        kill_process(process);
    else if (process && process->exit_code < 0)
        kill(-process->pid, number);
}

static void step_signal(struct call *call) {
    if (!call->process->kill_rounds)
        finish_call(call);
}

static bool is_listed(const struct process *process) {
    return is_spawned(process) && !is_displaced(process);
}

static void open_list(struct call *call, struct reader *request) {
    (void)request;
    int count = 0;
    for (struct process *process = processes; process; process = process->next)
        count += is_listed(process);
    struct buffer *frame = begin_frame(call, FRAME_DONE);
    put_number(frame, count);
    for (struct process *process = processes; process; process = process->next)
        if (is_listed(process))
            put_process(frame, process);
    end_frame();
}

const struct handler exec_handler = {open_exec, step_exec, close_exec, .needs_descriptors = true};
const struct handler start_process_handler = {open_start, step_start, .needs_descriptors = true};
const struct handler attach_process_handler = {.open = open_attach, .step = step_attach};
const struct handler write_process_handler = {.open = open_write, .step = step_write};
const struct handler resize_process_handler = {.open = open_resize};
const struct handler signal_process_handler = {.open = open_signal, .step = step_signal};
const struct handler list_processes_handler = {.open = open_list};
