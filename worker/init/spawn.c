/* Starting a program in a clean state. */
#include "init.h"

#include <grp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

/* New connections and the search for descendants must work when calls have taken the rest. */
enum { RESERVED_DESCRIPTORS = 64, CAP_SYS_ADMIN = 21 };

static struct rlimit original_limit;

void raise_descriptor_limit(void) {
    getrlimit(RLIMIT_NOFILE, &original_limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){original_limit.rlim_max, original_limit.rlim_max});
}

bool has_spare_descriptors(void) {
    int lowest_free = dup(STDERR_FILENO);
    bool has_spare =
        lowest_free >= 0 && (rlim_t)lowest_free + RESERVED_DESCRIPTORS < original_limit.rlim_max;
    close_fd(&lowest_free);
    return has_spare;
}

static void unblock_signals(void) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static bool attach_stdio(const struct command *command, const int stdio[3], uid_t owner) {
    for (int fd = 0; fd < 3; fd++) {
        struct stat status;
        if (dup2(stdio[fd], fd) < 0)
            return false;
        /* Only the owner of a pipe or a terminal can open it again as /dev/stdout. */
        if (owner && (command->has_tty || (fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode))))
            (void)!fchown(fd, owner, -1);
    }
    if (command->has_tty)
        link_terminal();
    return setsid() >= 0 && (!command->has_tty || ioctl(STDIN_FILENO, TIOCSCTTY, 0) == 0);
}

static bool become_user(const struct user *user) {
    /* Init may have this capability, but only in order to set the host name. */
    if (prctl(PR_CAPBSET_READ, CAP_SYS_ADMIN) > 0 && prctl(PR_CAPBSET_DROP, CAP_SYS_ADMIN) < 0)
        return false;
    /* A rootless container may forbid setgroups, and then has no user but root. */
    if (setgroups(user->group_count, user->groups) < 0 && user->uid)
        return false;
    return setgid(user->gid) == 0 && setuid(user->uid) == 0;
}

static void set_environment(const struct command *command, const struct user *user) {
    setenv("HOME", user->home, *command->user || !sandbox.keeps_home);
    setenv("PATH", DEFAULT_PATH, false);
    if (command->has_tty)
        setenv("TERM", "xterm-256color", false);
    add_environment(command->environment);
}

/* Search PATH and execute. A file without a #! line runs in the shell, whatever the C library. */
static void execute(char **arguments) {
    execvp(arguments[0], arguments);
    if (errno != ENOEXEC)
        return;
    size_t count = 0;
    while (arguments[count])
        count++;
    char **shell = check_allocation(calloc(count + 4, sizeof *shell));
    memcpy(shell, (char *[]){"sh", "-c", "exec \"$0\" \"$@\""}, 3 * sizeof *shell);
    memcpy(shell + 3, arguments, count * sizeof *shell);
    execv("/bin/sh", shell);
    errno = ENOEXEC;
}

/* Turn the forked child into the command, or return why that failed. */
static enum cause become_command(const struct command *command, const int stdio[3]) {
    struct user user;
    if (command->serial)
        mark_descendants(command->serial);
    if (!find_user(*command->user ? command->user : sandbox.user, &user))
        return CAUSE_USER;
    /* As in a container, any user may start in the default directory. */
    if (!*command->working_dir && chdir(sandbox.working_dir) < 0)
        return CAUSE_WORKING_DIR;
    if (!attach_stdio(command, stdio, user.uid) || !become_user(&user))
        return CAUSE_SYSTEM;
    if (*command->working_dir && chdir(resolve_path(command->working_dir)) < 0)
        return CAUSE_WORKING_DIR;
    set_environment(command, &user);
    setrlimit(RLIMIT_NOFILE, &original_limit);
    unblock_signals();
    execute(command->arguments);
    return CAUSE_PROGRAM;
}

/* Fork a command. `status_fd` yields a struct failure, or end of file once the program runs. */
pid_t spawn(const struct command *command, const int stdio[3], int *status_fd) {
    int status[2];
    if (pipe2(status, O_CLOEXEC | O_NONBLOCK) < 0)
        return -1;
    pid_t pid = fork();
    if (pid == 0) {
        struct failure failure = {.cause = become_command(command, stdio)};
        failure.error = errno;
        write_all(status[1], &failure, sizeof failure);
        _exit(127);
    }
    close_fd(&status[1]);
    if (pid < 0)
        close_fd(&status[0]);
    *status_fd = status[0];
    return pid;
}
