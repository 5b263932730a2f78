/* The shim, which runs on the host. It runs one command in the current folder, and keeps its output
 * and its exit code there. rewarm_worker/system/shim.py describes those files.
 *
 * The shim is a separate process, so that a sandbox outlives the worker. It keeps its inherited
 * descriptors open until it exits: they show that it is alive, and reserve the sandbox's capacity
 * and ports. */
#include "init.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* At most two files of LOG_BYTES are kept: the log and its predecessor. */
enum { LOG_BYTES = 32 << 20, LOG_HEADER_BYTES = 4, PIECE_BYTES = 64 << 10 };
enum { POSITION_FRAME = 3, POSITION_BYTES = 8 };

static int log_file;
static uint64_t position; /* The bytes of output so far, including those that were dropped. */
static bool needs_position;

static int open_log(void) { return open("log", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600); }

/* Overwrite the blanks that the worker has written, which works on a full disk too. */
static void write_number(const char *name, unsigned long long number) {
    int fd = open(name, O_WRONLY | O_CLOEXEC);
    if (fd >= 0)
        dprintf(fd, "%llu", number);
    close_fd(&fd);
}

static void put_big_endian(unsigned char *start, int size, uint64_t number) {
    for (int i = size - 1; i >= 0; i--, number >>= 8)
        start[i] = number;
}

static void put_log_header(unsigned char *header, int kind, size_t length) {
    header[0] = kind;
    put_big_endian(header + 1, LOG_HEADER_BYTES - 1, length);
}

static bool rotate_log(void) {
    /* After an earlier attempt that could not create the new log, there is none to rename. */
    int next = rename("log", "log.1") < 0 && errno != ENOENT ? -1 : open_log();
    if (next < 0)
        return false;
    close(log_file);
    log_file = next;
    needs_position = true;
    return true;
}

/* Append a frame whole or not at all. There must be space for a position frame before it. */
static bool append_frame(unsigned char *frame, size_t size) {
    if (lseek(log_file, 0, SEEK_END) >= LOG_BYTES && !rotate_log())
        return false;
    if (needs_position) {
        frame -= LOG_HEADER_BYTES + POSITION_BYTES;
        size += LOG_HEADER_BYTES + POSITION_BYTES;
        put_log_header(frame, POSITION_FRAME, POSITION_BYTES);
        put_big_endian(frame + LOG_HEADER_BYTES, POSITION_BYTES, position);
    }
    off_t end = lseek(log_file, 0, SEEK_END);
    if (write(log_file, frame, size) == (ssize_t)size)
        return true;
    (void)!ftruncate(log_file, end);
    return false;
}

/* Copy one read from a pipe to the log, and return false at its end. On a full disk, the output is
 * dropped and the sandbox keeps running. */
static bool copy_output(int pipe, int stream) {
    static unsigned char space[2 * LOG_HEADER_BYTES + POSITION_BYTES + PIECE_BYTES];
    unsigned char *frame = space + LOG_HEADER_BYTES + POSITION_BYTES;
    ssize_t count = read(pipe, frame + LOG_HEADER_BYTES, PIECE_BYTES);
    if (count <= 0)
        return count < 0 && should_retry();
    put_log_header(frame, stream, count);
    needs_position = !append_frame(frame, LOG_HEADER_BYTES + count);
    position += count;
    if (needs_position)
        write_number("printed", position);
    return true;
}

static _Noreturn void run_command(char **command, int output, int errors) {
    /* Die with the shim, since nothing else holds the command's claim or reads its output. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(errors, STDERR_FILENO);
    hide_inherited_descriptors();
    /* The runtime creates the missing mount points, and every user must be able to enter them. */
    umask(022);
    execvp(*command, command);
    dprintf(STDERR_FILENO, "cannot run %s: %s\n", *command, strerror(errno));
    _exit(127);
}

/* Log the child's output until it exits. All that it wrote is in the pipes by then. */
static void copy_until_exit(pid_t child, int output, int errors) {
    struct pollfd sources[] = {
        {syscall(SYS_pidfd_open, child, 0), POLLIN, 0},
        [STDOUT_FILENO] = {output, POLLIN, 0},
        [STDERR_FILENO] = {errors, POLLIN, 0},
    };
    while (sources[STDOUT_FILENO].fd >= 0 || sources[STDERR_FILENO].fd >= 0) {
        if (poll(sources, 3, -1) < 0)
            continue;
        if (!sources[STDOUT_FILENO].revents && !sources[STDERR_FILENO].revents)
            return;
        for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++)
            if (sources[stream].revents && !copy_output(sources[stream].fd, stream))
                sources[stream].fd = -1;
    }
}

int run_shim(char **command) {
    int output[2], errors[2], status;
    pid_t child = fork();
    if (child)
        return child < 0;
    prctl(PR_SET_NAME, "rewarm-shim");
    log_file = open_log();
    if (log_file < 0 || pipe(output) < 0 || pipe(errors) < 0 || (child = fork()) < 0)
        die("start the command");
    if (!child)
        run_command(command, output[1], errors[1]);
    signal(SIGXFSZ, SIG_IGN);
    write_number("pid", child);
    close(output[1]);
    close(errors[1]);
    copy_until_exit(child, output[0], errors[0]);
    if (waitpid(child, &status, 0) < 0)
        die("wait for the command");
    write_number("exit", to_exit_code(status));
    return 0;
}
