/* The bridge, which passes its standard input and output to init, and the code that receives them.
 *
 * Relaying the bytes would triple what a transfer costs under gVisor. The bridge stays only because
 * a container engine closes an exec's stdio when its process ends.
 *
 * Init listens on an abstract datagram socket, which no `rm -rf` can remove. Anyone can send to it,
 * and gVisor's SO_PEERCRED cannot be trusted, so a bridge proves that it is root: it reads a secret
 * from one of init's descriptors, and sends that along with its own. A stranger's datagram is
 * dropped, and leaves no state behind.
 *
 * A newer bridge may meet an older init, so this exchange must never change. */
#include "init.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { KEY_FD = 63, KEY_ATTEMPTS = 1000, KEY_RETRY_MS = 5, SOCKET_BYTES = 512 << 10 };

static struct key {
    struct sockaddr_un address;
    unsigned char secret[32];
} key;

/* The descriptors of a greeting. The first is one end of a socket pair, by which each side sees
 * that the other has gone. A microVM's supervisor sends only that, and uses it as the stream. */
enum { LIFELINE, INPUT, OUTPUT, GREETING_FDS };

static int listener, lifeline = -1;
static pid_t bridge_pid;

/* A message with a secret, the bridge's process id and its descriptors. */
struct greeting {
    struct msghdr header;
    struct iovec vector;
    struct {
        unsigned char secret[sizeof key.secret];
        pid_t pid;
    } body;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(GREETING_FDS * sizeof(int))];
};

static void prepare_greeting(struct greeting *greeting) {
    *greeting = (struct greeting){.vector = {&greeting->body, sizeof greeting->body}};
    greeting->header.msg_iov = &greeting->vector;
    greeting->header.msg_iovlen = 1;
    greeting->header.msg_control = greeting->control;
    greeting->header.msg_controllen = sizeof greeting->control;
}

void listen_for_bridges(void) {
    /* The name is random, since sandboxes may share a network namespace. It fills the address. */
    unsigned long long suffix;
    fill_random(&suffix, sizeof suffix);
    fill_random(key.secret, sizeof key.secret);
    key.address.sun_family = AF_UNIX;
    snprintf(key.address.sun_path + 1, sizeof key.address.sun_path - 1, "rewarm-init-%094llx",
             suffix);
    listener = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&key.address, sizeof key.address) < 0)
        die("listen for the bridge");
    int fd = memfd_create("key", MFD_CLOEXEC);
    if (fd < 0 || fchmod(fd, 0400) < 0 || !write_all(fd, &key, sizeof key) ||
        dup3(fd, KEY_FD, O_CLOEXEC) < 0)
        die("store the bridge's key");
    close(fd);
}

/* Compare in constant time. */
static bool is_secret(const unsigned char *candidate) {
    unsigned char difference = 0;
    for (size_t i = 0; i < sizeof key.secret; i++)
        difference |= candidate[i] ^ key.secret[i];
    return !difference;
}

static bool is_bridge_alive(void) {
    return lifeline >= 0 && recv(lifeline, &(char){0}, 1, MSG_DONTWAIT) < 0 && should_retry();
}

/* Kill the bridge, since a stopped one would hold the host's pipes for ever. While it is alive, its
 * process id cannot have been reused. */
void end_bridge(void) {
    if (bridge_pid > 1 && is_bridge_alive())
        kill(bridge_pid, SIGKILL);
    close_fd(&lifeline);
}

static void receive_greeting(void) {
    struct greeting greeting;
    prepare_greeting(&greeting);
    ssize_t size = recvmsg(listener, &greeting.header, MSG_CMSG_CLOEXEC);
    struct cmsghdr *control = size < 0 ? NULL : CMSG_FIRSTHDR(&greeting.header);
    if (!control || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS)
        return;
    bool is_root = size == sizeof greeting.body && is_secret(greeting.body.secret);
    int fds[GREETING_FDS + 1]; /* Padding leaves space for one more, which must not leak. */
    size_t count = MIN(control->cmsg_len - CMSG_LEN(0), sizeof fds) / sizeof *fds;
    memcpy(fds, CMSG_DATA(control), count * sizeof *fds);
    if (is_root && count == GREETING_FDS) {
        start_connection(fds[INPUT], fds[OUTPUT]);
        lifeline = fds[LIFELINE];
        bridge_pid = greeting.body.pid;
    } else if (is_root && count == 1) {
        start_connection(fds[LIFELINE], fcntl(fds[LIFELINE], F_DUPFD_CLOEXEC, 0));
    } else {
        while (count)
            close(fds[--count]);
    }
}

void accept_bridge(void) {
    if (lifeline >= 0 && is_ready(lifeline) && !is_bridge_alive())
        end_connection();
    if (is_ready(listener))
        receive_greeting();
    watch(listener, POLLIN);
    if (lifeline >= 0)
        watch(lifeline, POLLIN);
}

static bool read_key(pid_t init) {
    char *path = format("/proc/%d/fd/%d", init, KEY_FD);
    int fd = open(path, O_RDONLY);
    bool is_read = fd >= 0 && read(fd, &key, sizeof key) == sizeof key;
    close_fd(&fd);
    free(path);
    return is_read;
}

/* Return a socket to the init with this process id, or -1 if that does not listen. */
int try_reach_init(pid_t init, bool lends_stdio) {
    if (!read_key(init))
        return -1;
    int pair[2], sender = socket(AF_UNIX, SOCK_DGRAM, 0);
    if (sender < 0 || socketpair(AF_UNIX, SOCK_STREAM, 0, pair) < 0)
        die("create a socket");
    for (int i = 0; i < 2 && !lends_stdio; i++)
        setsockopt(pair[i], SOL_SOCKET, SO_SNDBUF, &(int){SOCKET_BYTES}, sizeof(int));
    struct greeting greeting;
    prepare_greeting(&greeting);
    memcpy(greeting.body.secret, key.secret, sizeof key.secret);
    greeting.body.pid = getpid();
    struct cmsghdr *control = CMSG_FIRSTHDR(&greeting.header);
    int fds[] = {[LIFELINE] = pair[1], [INPUT] = STDIN_FILENO, [OUTPUT] = STDOUT_FILENO};
    size_t size = lends_stdio ? sizeof fds : sizeof *fds;
    greeting.header.msg_controllen = CMSG_SPACE(size);
    control->cmsg_len = CMSG_LEN(size);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(control), fds, size);
    if (connect(sender, (struct sockaddr *)&key.address, sizeof key.address) < 0 ||
        sendmsg(sender, &greeting.header, 0) < 0)
        close_fd(&pair[0]);
    close_fd(&sender);
    close_fd(&pair[1]);
    if (pair[0] >= 0)
        fcntl(pair[0], F_SETFL, O_NONBLOCK);
    return pair[0];
}

int run_bridge(char **argv) {
    set_title(argv, "rewarm-init bridge");
    signal(SIGTERM, SIG_IGN); /* Calls last through a stop's grace period. */
    int init, attempts = KEY_ATTEMPTS;
    /* Init may have only just started. */
    while ((init = try_reach_init(1, true)) < 0 && errno == ENOENT && --attempts)
        poll(NULL, 0, KEY_RETRY_MS);
    if (init < 0)
        die("reach init");
    while (poll(&(struct pollfd){.fd = init, .events = POLLIN}, 1, -1) < 0 && errno == EINTR)
        continue;
    return 0;
}
