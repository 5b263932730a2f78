/* The pipes or the terminal of a process, which init keeps draining after the process has ended. */
#include "init.h"

#include <sys/ioctl.h>
#include <termios.h>

enum { TERMINAL_CHECK_MS = 5000, READER_CHECK_MS = 50 };

/* An output that background children may still write to. Closing it would send them SIGPIPE or
 * SIGHUP, and ignoring it would block them, so init reads and discards. */
static struct drain {
    struct drain *next;
    int fd;
    /* gVisor's terminals never report an end of file. These are kept while descendants live. */
    int64_t terminal_serial, next_check;
} *drains;

/* The two open functions leave what they have opened, even on failure, for the caller to close. */
bool open_pipes(struct streams *streams, int stdio[3]) {
    int *own_ends[] = {&streams->input, &streams->output[0], &streams->output[1]};
    for (int fd = 0; fd < 3; fd++) {
        int ends[2];
        if (pipe2(ends, O_CLOEXEC) < 0)
            return false;
        stdio[fd] = ends[fd != STDIN_FILENO];
        *own_ends[fd] = ends[fd == STDIN_FILENO];
        fcntl(*own_ends[fd], F_SETFL, O_NONBLOCK);
    }
    return true;
}

static bool set_size(int master, int rows, int columns) {
    return ioctl(master, TIOCSWINSZ, &(struct winsize){.ws_row = rows, .ws_col = columns}) == 0;
}

/* Make a backspace erase a whole character, and not only its last byte. */
static void use_utf8(int terminal) {
    struct termios modes;
    if (tcgetattr(terminal, &modes) == 0) {
        modes.c_iflag |= IUTF8;
        tcsetattr(terminal, TCSANOW, &modes);
    }
}

bool open_terminal(struct streams *streams, int stdio[3], int rows, int columns) {
    const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    char path[32];
    int master = streams->output[0] = open("/dev/pts/ptmx", flags | O_NONBLOCK);
    if (master < 0 || unlockpt(master) || ptsname_r(master, path, sizeof path))
        return false;
    if ((streams->terminal = open(path, flags)) < 0 || !set_size(master, rows, columns))
        return false;
    use_utf8(streams->terminal);
    for (int fd = 0; fd < 3; fd++)
        if ((stdio[fd] = fcntl(streams->terminal, F_DUPFD_CLOEXEC, 0)) < 0)
            return false;
    return (streams->input = fcntl(master, F_DUPFD_CLOEXEC, 0)) >= 0;
}

bool resize_terminal(const struct streams *streams, pid_t session, int rows, int columns) {
    if (!set_size(streams->output[0], rows, columns))
        return false;
    /* gVisor sends no SIGWINCH. A second one on Linux is harmless. */
    pid_t foreground = tcgetpgrp(streams->output[0]);
    if (foreground > 1)
        kill(-foreground, SIGWINCH);
    else
        signal_descendants(0, session, SIGWINCH);
    return true;
}

static struct termios read_modes(const struct streams *streams) {
    struct termios modes = {.c_cc[VEOF] = '\4'};
    tcgetattr(streams->terminal, &modes);
    return modes;
}

/* Queue a terminal's end-of-file character. Return whether it only ends a partial line, so that a
 * second one must follow. */
bool queue_end_of_file(struct streams *streams, struct buffer *input) {
    struct termios modes = read_modes(streams);
    cc_t last = streams->last_input;
    put_bytes(input, &modes.c_cc[VEOF], 1);
    streams->last_input = 0;
    return modes.c_lflag & ICANON && last && last != '\n' && last != '\r' &&
           last != modes.c_cc[VEOF];
}

/* Send the second end-of-file character. gVisor drops one that arrives before the line is read. */
void send_owed_end_of_file(struct streams *streams, bool waits_for_reader) {
    if (!streams->owes_end_of_file || streams->input < 0)
        return;
    struct termios modes = read_modes(streams);
    bool is_unread = poll(&(struct pollfd){.fd = streams->terminal, .events = POLLIN}, 1, 0);
    if ((waits_for_reader && is_unread) || write(streams->input, &modes.c_cc[VEOF], 1) < 0)
        wake_in(READER_CHECK_MS);
    else
        streams->owes_end_of_file = false;
}

/* Close the input, and start to drain the outputs that are still open. */
void release_streams(struct streams *streams, int64_t serial) {
    for (int i = 0; i < 2; i++) {
        if (streams->output[i] < 0)
            continue;
        struct drain *drain = NEW(struct drain);
        *drain = (struct drain){drains, streams->output[i], streams->terminal < 0 ? 0 : serial, 0};
        drains = drain;
        streams->output[i] = -1;
    }
    close_fd(&streams->input);
    close_fd(&streams->terminal);
}

static bool is_drained(struct drain *drain) {
    static char discarded[64 << 10];
    if (is_ready(drain->fd)) {
        ssize_t count = read(drain->fd, discarded, sizeof discarded);
        if (count == 0 || (count < 0 && !should_retry()))
            return true;
    }
    if (!drain->terminal_serial || !is_due(drain->next_check))
        return false;
    drain->next_check = running_time() + TERMINAL_CHECK_MS;
    wake_in(TERMINAL_CHECK_MS);
    return signal_descendants(drain->terminal_serial, 0, 0) == 0;
}

void step_drains(void) {
    for (struct drain **link = &drains, *drain; (drain = *link);) {
        if (is_drained(drain)) {
            *link = drain->next;
            close(drain->fd);
            free(drain);
        } else {
            watch(drain->fd, POLLIN);
            link = &drain->next;
        }
    }
}
