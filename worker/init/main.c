/* Rewarm's init: PID 1 of a sandbox. docs/init.md describes it.
 *
 *   rewarm-init run [--id ID] [--user USER] [--keep-home] [--keep-hosts] [--keep-hostname]
 *                   [--stop-signal NUMBER] [--volume PATH]... [--fifo PATH]... [--wait]
 *                   [--link PATH TARGET]... -- [COMMAND...]
 *   rewarm-init bridge | export | import
 *   rewarm-init watch DIRECTORY RECURSIVE IDLE_SECONDS
 *   rewarm-init shim COMMAND...
 *   /init supervise
 */
#include "init.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#ifndef MFD_EXEC
#define MFD_EXEC 0x10
#endif

enum { MAX_REAPED_PER_TURN = 256, HANG_UP_DELAY_MS = 1000 };

static pid_t main_pid; /* Zero if there is no main command, or it has exited. */
static char **waiting_command; /* The main command, until it is started. */
static bool waits_for_worker;
static int stop_signal = SIGTERM;
static struct {
    bool has_begun, has_signalled_all;
    int exit_code;
    int64_t hang_up_time; /* In running_time(), or zero. */
} stopping;

/* Execute a sealed copy of this program. A checkpoint then holds init's own bytes, so the host's
 * file may change before the restore, and nothing in the sandbox can write to that file. */
static void move_into_memory(char **argv, char *mode) {
    const int flags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
    int source = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    int copy = memfd_create("rewarm-init", flags | MFD_EXEC);
    if (copy < 0) /* Only newer kernels know MFD_EXEC. */
        copy = memfd_create("rewarm-init", flags);
    struct buffer chunk = {0};
    for (ssize_t count; (count = buffer_read(&chunk, source, 64 << 10)); chunk.end = 0)
        if (count < 0 || !write_all(copy, chunk.data, count))
            die("copy itself into memory");
    fcntl(copy, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE);
    fchmod(copy, 0555);
    argv[1] = mode;
    fexecve(copy, argv, environ);
    die("execute its copy");
}

static int open_signals(void) {
    sigset_t signals;
    sigfillset(&signals);
    sigdelset(&signals, SIGSEGV);
    sigdelset(&signals, SIGBUS);
    sigprocmask(SIG_SETMASK, &signals, NULL);
    /* Children inherit these actions. The C library refuses to reset the signals it reserves. */
    const uint64_t default_action[4] = {0};
    for (int number = 1; number <= 64; number++)
        if (number != SIGSEGV && number != SIGBUS)
            syscall(SYS_rt_sigaction, number, default_action, NULL, sizeof(uint64_t));
    int fd = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
    if (fd < 0)
        die("receive signals");
    return fd;
}

static _Noreturn void stop(int exit_code) {
    end_connection(); /* This removes half-written files, which may be on a mount. */
    exit(exit_code);
}

static void signal_all(void) {
    if (stopping.has_signalled_all)
        return;
    stopping.has_signalled_all = true;
    /* SIGHUP would cut short a program that handles only SIGTERM, so it comes a little later. */
    stopping.hang_up_time = running_time() + HANG_UP_DELAY_MS;
    kill(-1, SIGTERM);
    kill(-1, SIGCONT);
}

/* Ask every process to end. The worker ends the grace period, with SIGURG and then SIGKILL. */
static void begin_stop(int number) {
    if (stopping.has_begun)
        return;
    stopping.has_begun = true;
    stopping.exit_code = 128 + number;
    if (!main_pid || stop_signal == SIGTERM) {
        signal_all();
        return;
    }
    /* An image names another signal because SIGTERM ends its program badly, as it does the workers
     * of nginx. So the other processes get SIGTERM only once the command has exited. */
    continue_processes(); /* The command may wait for children that an export has stopped. */
    kill(main_pid, SIGCONT);
    kill(main_pid, stop_signal);
}

static void step_stop(void) {
    if (!stopping.hang_up_time || !is_due(stopping.hang_up_time))
        return;
    stopping.hang_up_time = 0;
    hang_up_terminals();
}

/* Reap some children, and return whether more may be waiting. */
static bool reap_children(void) {
    for (int i = 0, status; i < MAX_REAPED_PER_TURN; i++) {
        pid_t pid = waitpid(-1, &status, WNOHANG);
        if (pid < 0 && errno == ECHILD && stopping.has_begun)
            stop(stopping.exit_code);
        if (pid <= 0)
            return false;
        int exit_code = to_exit_code(status);
        if (pid == main_pid && !stopping.has_begun)
            stop(exit_code);
        if (pid == main_pid) {
            main_pid = 0;
            stopping.exit_code = exit_code;
            signal_all();
        }
        record_exit(pid, exit_code);
    }
    wake_in(0);
    return true;
}

/* A sender outside the sandbox has no process id in it. The sender of a queued signal, whose code
 * is negative, can claim to be anyone. */
static bool is_from_runtime(const struct signalfd_siginfo *signal) {
    return signal->ssi_code >= 0 && !signal->ssi_pid;
}

static void handle_signals(int fd) {
    static bool has_zombies;
    struct signalfd_siginfo signals[16];
    ssize_t size = is_ready(fd) ? read(fd, signals, sizeof signals) : 0;
    for (ssize_t i = 0; i < size / (ssize_t)sizeof *signals; i++) {
        int number = signals[i].ssi_signo;
        if (number == SIGCHLD)
            has_zombies = true;
        else if (number == SIGPIPE || number == SIGXFSZ)
            continue; /* Init's own writes cause these. */
        else if (!is_from_runtime(&signals[i]))
            continue;
        else if (number == SIGTERM || (number == SIGINT && !main_pid))
            begin_stop(number);
        else if (number == SIGURG && stopping.has_begun)
            stop(main_pid ? 128 + SIGKILL : stopping.exit_code);
        else if (main_pid)
            kill(main_pid, number);
    }
    has_zombies = (has_zombies || stopping.has_begun) && reap_children();
    watch(fd, POLLIN);
}

/* Start the main command, once. If that fails, exit with 127 after a line that the worker
 * recognizes. */
static void start_main_command(void) {
    char **arguments = waiting_command;
    waiting_command = NULL;
    if (!arguments || !*arguments || stopping.has_begun)
        return;
    struct command command = {arguments, (char *[]){NULL}, "", "", 0, false};
    struct failure failure = {0};
    int status_fd;
    if ((main_pid = spawn(&command, (int[]){0, 1, 2}, &status_fd)) < 0)
        die("start a process");
    while (read(status_fd, &failure, sizeof failure) < 0 && should_retry())
        poll(&(struct pollfd){.fd = status_fd, .events = POLLIN}, 1, -1);
    close(status_fd);
    if (!failure.cause)
        return;
    if (failure.cause == CAUSE_USER)
        dprintf(STDERR_FILENO, "rewarm-init: cannot find the user \"%s\"\n", sandbox.user);
    else
        dprintf(STDERR_FILENO, "rewarm-init: cannot start \"%.200s\": %s\n", arguments[0],
                strerror(failure.error));
    _exit(127);
}

bool is_command_waiting(void) {
    return waiting_command;
}

static void open_start_command(struct call *call, struct reader *request) {
    (void)request;
    start_main_command();
    finish_call(call);
}

const struct handler start_command_handler = {.open = open_start_command};

/* Apply the options, and return the command that follows them. */
static char **parse_options(char **words, const char **id) {
    for (; *words && strcmp(*words, "--"); words++) {
        if (!strcmp(*words, "--id") && words[1])
            *id = *++words;
        else if (!strcmp(*words, "--user") && words[1])
            sandbox.user = *++words;
        else if (!strcmp(*words, "--keep-home"))
            sandbox.keeps_home = true;
        else if (!strcmp(*words, "--keep-hosts"))
            sandbox.keeps_hosts = true;
        else if (!strcmp(*words, "--keep-hostname"))
            sandbox.keeps_hostname = true;
        else if (!strcmp(*words, "--stop-signal") && words[1])
            stop_signal = atoi(*++words);
        else if (!strcmp(*words, "--volume") && words[1])
            make_volume(*++words);
        else if (!strcmp(*words, "--fifo") && words[1])
            remake_fifo(*++words);
        else if (!strcmp(*words, "--wait"))
            waits_for_worker = true;
        else if (!strcmp(*words, "--link") && words[1] && words[2])
            make_link(words[1], words[2]), words += 2;
        else
            errno = EINVAL, die("parse its options");
    }
    return *words ? words + 1 : words;
}

static char **copy_arguments(int argc, char **argv) {
    char **copy = check_allocation(calloc(argc + 1, sizeof *copy));
    for (int i = 0; i < argc; i++)
        copy[i] = format("%s", argv[i]);
    return copy;
}

static _Noreturn void serve(int argc, char **argv) {
    static char **volatile arguments; /* This keeps the copy reachable for a leak check. */
    const char *id = NULL;
    arguments = copy_arguments(argc, argv);
    umask(022);
    waiting_command = parse_options(arguments + 2, &id);
    set_title(argv, "rewarm-init"); /* A `pkill -f` of the command must not match init. */
    prctl(PR_SET_NAME, "rewarm-init");
    if (!(sandbox.working_dir = getcwd(NULL, 0)) || chdir("/") < 0)
        die("find the working directory");
    hide_inherited_descriptors();
    raise_descriptor_limit();
    int signals = open_signals();
    prepare_machine();
    if (id)
        set_sandbox_id(id); /* A read-only root is no reason to refuse the command. */
    listen_for_bridges();
    if (!waits_for_worker)
        start_main_command();

    for (;;) {
        wait_for_events();
        handle_signals(signals);
        step_stop();
        accept_bridge();
        receive_frames();
        step_processes();
        step_drains();
        step_calls();
        expire_listings();
        send_frames();
    }
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    if (!strcmp(mode, "bridge"))
        return run_bridge(argv);
    if (!strcmp(mode, "watch") && argc == 5)
        move_into_memory(argv, "watching");
    if (!strcmp(mode, "watching") && argc == 5)
        return run_watcher(argv[2], atoi(argv[3]), atoi(argv[4]));
    if (!strcmp(mode, "shim") && argc > 2)
        return run_shim(argv + 2);
    /* On a host, these would stop every process, or replace files. */
    bool is_in_sandbox = argc > 1 && !strcmp(argv[0], INIT_PATH);
    if (is_in_sandbox && !strcmp(mode, "export"))
        return export_changes();
    if (is_in_sandbox && !strcmp(mode, "import"))
        return import_changes();
    /* Outside a PID namespace of its own, init would rewrite the host's files and name. */
    if (getpid() == 1 && !strcmp(mode, "run"))
        move_into_memory(argv, "serve");
    if (getpid() == 1 && !strcmp(mode, "serve"))
        serve(argc, argv);
    if (getpid() == 1 && !strcmp(mode, "supervise") && !strcmp(argv[0], "/init"))
        supervise();
    fputs("rewarm-init: this is PID 1 of a Rewarm sandbox, and only a worker starts it\n", stderr);
    return 2;
}
