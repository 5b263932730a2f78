/* The table of processes that the worker started. It follows each from its start to its removal. */
#include "init.h"

#include <time.h>

enum {
    MAX_RUNNING = 256,
    MAX_ENDED = 64, /* Execs and lasting processes are counted apart. */
    MAX_ENDED_OUTPUT_BYTES = 4 << 20,
    EXEC_RING_BYTES = 128 << 10,
    LASTING_RING_BYTES = 1 << 20,
    /* A caller that starts a process and attaches at once must not miss the first output. */
    HOLD_MS = 2000,
    /* An ended process is kept this much longer for its first attach, however many end after it. */
    UNREAD_MS = 8000,
    /* These two bound the output after an exit, which a background job could keep up for ever. */
    LINGER_MS = 2000,
    MAX_FINAL_BYTES = 64 << 20,
    TERMINAL_CHECK_MS = 50,
    KILL_ROUNDS = 200,
    KILL_INTERVAL_MS = 10,
};

struct process *processes; /* Oldest first. */
static struct tally ended[2]; /* Indexed by is_exec. */

struct process *start_process(struct command *command, int rows, int columns,
                              struct failure *failure) {
    static int64_t last_serial;
    struct process **link = &processes;
    int running = 0;
    for (; *link; link = &(*link)->next)
        running += !(*link)->has_ended;
    if (running >= MAX_RUNNING) {
        *failure = (struct failure){CAUSE_TOO_MANY_PROCESSES, 0};
        return NULL;
    }

    struct streams streams = {.input = -1, .output = {-1, -1}, .terminal = -1};
    int stdio[3] = {-1, -1, -1}, status_fd = -1;
    command->serial = ++last_serial;
    bool is_open = command->has_tty ? open_terminal(&streams, stdio, rows, columns)
                                    : open_pipes(&streams, stdio);
    /* Except for an import, what runs before the main command is a set-up, whose output is logged. */
    bool is_setup = is_command_waiting() && strcmp(command->arguments[0], INIT_PATH);
    for (int fd = 1; is_open && is_setup && fd < 3; fd++)
        dup3(STDOUT_FILENO, stdio[fd], O_CLOEXEC);
    pid_t pid = is_open ? spawn(command, stdio, &status_fd) : -1;
    for (int fd = 0; fd < 3; fd++)
        close_fd(&stdio[fd]);
    if (pid < 0) {
        *failure = (struct failure){CAUSE_SYSTEM, errno};
        close_fd(&streams.output[0]);
        close_fd(&streams.output[1]);
        release_streams(&streams, 0);
        return NULL;
    }

    *link = NEW(struct process);
    **link = (struct process){
        .serial = command->serial,
        .pid = pid,
        .has_tty = command->has_tty,
        .status_fd = status_fd,
        .exit_code = -1,
        .streams = streams,
        .hold_time = running_time() + HOLD_MS,
        .final_bytes = {MAX_FINAL_BYTES, MAX_FINAL_BYTES},
    };
    clock_gettime(CLOCK_REALTIME, &(*link)->start_time);
    return *link;
}

void record_exit(pid_t pid, int exit_code) {
    for (struct process *process = processes; process; process = process->next)
        if (process->pid == pid && process->exit_code < 0) {
            process->exit_code = exit_code;
            process->linger = (struct output_wait){running_time() + LINGER_MS, running_time(), false};
        }
}

/* Begin to kill a process and all its descendants. It ends once they are gone. */
void kill_process(struct process *process) {
    if (process->exit_code < 0)
        kill(process->pid, SIGSTOP);
    process->kill_rounds = KILL_ROUNDS;
    wake_in(0);
}

/* Send SIGHUP to the session of each terminal. An interactive shell ignores SIGTERM. */
void hang_up_terminals(void) {
    for (struct process *process = processes; process; process = process->next)
        if (process->has_tty && process->exit_code < 0)
            signal_descendants(0, process->pid, SIGHUP);
}

static void step_kill(struct process *process) {
    if (!process->kill_rounds || !is_due(process->next_kill))
        return;
    /* Once the leader has been reaped, its number may come to name another session. */
    pid_t session = process->exit_code < 0 ? process->pid : 0;
    /* Stop them all first, so that a fork bomb cannot refill the slots that the kills free. */
    bool has_survivors = signal_descendants(process->serial, session, SIGSTOP) > 0;
    if (has_survivors)
        signal_descendants(process->serial, session, SIGKILL);
    if (session)
        kill(process->pid, SIGKILL);
    process->kill_rounds = has_survivors ? process->kill_rounds - 1 : 0;
    process->next_kill = running_time() + KILL_INTERVAL_MS;
    wake_in(KILL_INTERVAL_MS);
}

static void step_start(struct process *process) {
    if (read(process->status_fd, &process->failure, sizeof process->failure) < 0 && should_retry())
        watch(process->status_fd, POLLIN);
    else
        close_fd(&process->status_fd);
}

/* Return how much may be added to the ring without replacing what a caller has yet to read. */
static int64_t free_space(const struct process *process) {
    const struct ring *ring = &process->output;
    int64_t oldest_unread = is_due(process->hold_time) ? ring->end : ring->start;
    for (const struct call *call = calls; call; call = call->next)
        if (call->process == process && is_reading_output(call))
            oldest_unread = MIN(oldest_unread, MAX(call->offset, ring->start));
    return ring->capacity - (ring->end - oldest_unread);
}

/* Move one stream's output into the ring, and return whether there may be more. */
static bool collect_output(struct process *process, bool is_stderr) {
    int *fd = &process->streams.output[is_stderr];
    int64_t *final_bytes = &process->final_bytes[is_stderr];
    bool has_exited = process->exit_code >= 0;
    if (*fd < 0 || *final_bytes <= 0)
        return false;
    if (!has_exited && !is_ready(*fd)) {
        watch(*fd, POLLIN);
        return true;
    }
    ring_grow(&process->output, process->is_exec ? EXEC_RING_BYTES : LASTING_RING_BYTES);
    int64_t space = free_space(process);
    process->is_reader_behind |= !space;
    if (!space)
        return true; /* The reader's progress causes another turn. */

    ssize_t count = ring_read(&process->output, *fd, is_stderr, space);
    if (count == 0 || (count < 0 && !should_retry()))
        close_fd(fd);
    else if (has_exited && count > 0)
        *final_bytes -= count;
    else if (process->linger.is_over && errno == EAGAIN)
        *final_bytes = 0;
    if (*fd < 0 || *final_bytes <= 0)
        return false;
    if (has_exited && (count > 0 || process->linger.is_over))
        wake_in(0);
    else
        watch(*fd, POLLIN);
    return true;
}

/* Decide whether to stop waiting for the end of an exited process's output. */
static void step_linger(struct process *process) {
    struct output_wait *linger = &process->linger;
    if (process->is_reader_behind)
        linger->deadline += running_time() - linger->last_step;
    linger->last_step = running_time();
    linger->is_over = linger->is_over || is_due(linger->deadline);
    /* A terminal reports no end of file, so its output ends with the last descendant. */
    if (process->has_tty && !linger->is_over && !is_ready(process->streams.output[0])) {
        linger->is_over = !signal_descendants(process->serial, 0, 0);
        wake_in(TERMINAL_CHECK_MS);
    }
}

static void step_process(struct process *process) {
    if (process->exit_code < 0 && process->deadline && is_due(process->deadline)) {
        process->deadline = 0;
        process->timed_out = true;
        kill_process(process);
    }
    step_kill(process);
    if (process->status_fd >= 0)
        step_start(process);
    if (process->status_fd >= 0 || process->has_ended)
        return;
    send_owed_end_of_file(&process->streams, true);
    if (process->exit_code >= 0)
        step_linger(process);
    process->is_reader_behind = false;
    bool has_more_stdout = collect_output(process, false);
    bool has_more_stderr = collect_output(process, true);
    if (process->exit_code >= 0 && !has_more_stdout && !has_more_stderr && !process->kill_rounds) {
        release_streams(&process->streams, process->serial);
        process->has_ended = true;
        process->ended_before = ended[process->is_exec];
        ended[process->is_exec].count += !process->failure.cause;
        ended[process->is_exec].output_bytes += process->output.capacity;
    }
}

static bool is_in_use(const struct process *process) {
    for (const struct call *call = calls; call; call = call->next)
        if (call->process == process)
            return true;
    bool is_unread = !process->is_exec && process->hold_time;
    return process->kill_rounds || (is_unread && !is_due(process->hold_time + UNREAD_MS));
}

/* Return whether so many have ended after the process that it is kept only while it is in use. */
bool is_displaced(const struct process *process) {
    return process->has_ended &&
           ended[process->is_exec].count - process->ended_before.count > MAX_ENDED;
}

/* Forget the processes that ended longest ago, or only their output, beyond the limits. */
static void prune_processes(void) {
    for (struct process **link = &processes, *process; (process = *link);) {
        const struct tally *now = &ended[process->is_exec], *then = &process->ended_before;
        bool is_unused = process->has_ended && !is_in_use(process);
        bool is_expired = process->failure.cause || is_displaced(process);
        bool is_output_expired = now->output_bytes - then->output_bytes > MAX_ENDED_OUTPUT_BYTES;
        if (is_unused && (is_expired || is_output_expired || process->is_exec))
            ring_free(&process->output);
        if (!is_unused || !is_expired) {
            link = &process->next;
            continue;
        }
        *link = process->next;
        free(process->id);
        free(process->request_id);
        free(process->command_line);
        free(process);
    }
}

void step_processes(void) {
    prune_processes();
    for (struct process *process = processes; process; process = process->next)
        step_process(process);
}
