/* What programs expect of any Linux machine, and an image or a runtime may lack. */
#include "init.h"

/* Shells take descriptors from 10 upwards, and 255. */
enum { TERMINAL_FD = 1023 };

static bool links_terminal;

/* Every step is best effort, since the root may be read-only. */
void prepare_machine(void) {
    if (mkdir("/tmp", 01777) == 0)
        chmod("/tmp", 01777);
    /* Older gVisor never opens /dev/tty. Linux gives ENXIO here, since init has no terminal. */
    int fd = open("/dev/tty", O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 && (errno == EIO || errno == ENOENT)) {
        char *target = format("/proc/self/fd/%d", TERMINAL_FD);
        unlink("/dev/tty");
        links_terminal = symlink(target, "/dev/tty") == 0;
        free(target);
    }
    close_fd(&fd);
}

/* Make /dev/tty lead to this process's standard input, if the runtime does not. */
void link_terminal(void) {
    if (links_terminal)
        dup2(STDIN_FILENO, TERMINAL_FD);
}
