/* The bridge, which joins its stdio to init, and init's side of meeting it.
 *
 * Init listens on an abstract datagram socket, which no `rm -rf` can remove. Anyone can send to it,
 * and gVisor's SO_PEERCRED cannot be trusted, so a bridge proves that it is root: it reads a secret
 * from one of init's descriptors, and sends that along with one end of a socket pair. A stranger's
 * datagram is dropped, and leaves no state behind.
 *
 * A newer bridge may meet an older init, so this exchange must never change. */
#include "init.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#define KEY_PATH "/proc/1/fd/63"
enum { KEY_FD = 63, KEY_ATTEMPTS = 1000, KEY_RETRY_MS = 5, COPY_BYTES = 256 << 10 };

static struct key {
    struct sockaddr_un address;
    unsigned char secret[32];
} key;

static int listener;

/* A message with a secret, the bridge's process id and one descriptor. */
struct greeting {
    struct msghdr header;
    struct iovec vector;
    struct {
        unsigned char secret[sizeof key.secret];
        pid_t pid;
    } body;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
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

/* Kill the previous bridge. If it has been stopped, it would hold the host's pipes for ever. Its
 * open connection shows that it is still alive, and so that its process id has not been reused. */
static void replace_bridge(int fd, pid_t pid) {
    static pid_t previous;
    if (previous > 1 && previous != pid && is_connected())
        kill(previous, SIGKILL);
    previous = pid;
    replace_connection(fd);
}

void accept_bridge(void) {
    watch(listener, POLLIN);
    if (!is_ready(listener))
        return;
    struct greeting greeting;
    prepare_greeting(&greeting);
    ssize_t size = recvmsg(listener, &greeting.header, MSG_CMSG_CLOEXEC);
    struct cmsghdr *control = size < 0 ? NULL : CMSG_FIRSTHDR(&greeting.header);
    if (!control || control->cmsg_level != SOL_SOCKET || control->cmsg_type != SCM_RIGHTS)
        return;
    bool is_root = size == sizeof greeting.body && is_secret(greeting.body.secret);
    /* Padding leaves space for a second descriptor, which must not leak. */
    for (size_t i = 0; CMSG_LEN((i + 1) * sizeof(int)) <= control->cmsg_len; i++) {
        int fd;
        memcpy(&fd, CMSG_DATA(control) + i * sizeof fd, sizeof fd);
        if (is_root && i == 0)
            replace_bridge(fd, greeting.body.pid);
        else
            close(fd);
    }
}

/* Read init's key, and wait for it if init has only just started. */
static void read_key(void) {
    int fd, attempts = KEY_ATTEMPTS;
    while ((fd = open(KEY_PATH, O_RDONLY)) < 0 && errno == ENOENT && --attempts)
        poll(NULL, 0, KEY_RETRY_MS);
    if (fd < 0 || read(fd, &key, sizeof key) != sizeof key)
        die("read the bridge's key");
    close(fd);
}

static int connect_to_init(void) {
    int pair[2], sender = socket(AF_UNIX, SOCK_DGRAM, 0);
    if (sender < 0 || socketpair(AF_UNIX, SOCK_STREAM, 0, pair) < 0)
        die("create a socket");
    for (int i = 0; i < 2; i++)
        setsockopt(pair[i], SOL_SOCKET, SO_SNDBUF, &(int){2 * COPY_BYTES}, sizeof(int));
    struct greeting greeting;
    prepare_greeting(&greeting);
    memcpy(greeting.body.secret, key.secret, sizeof key.secret);
    greeting.body.pid = getpid();
    struct cmsghdr *control = CMSG_FIRSTHDR(&greeting.header);
    control->cmsg_len = CMSG_LEN(sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(control), &pair[1], sizeof(int));
    if (connect(sender, (struct sockaddr *)&key.address, sizeof key.address) < 0 ||
        sendmsg(sender, &greeting.header, 0) < 0)
        die("reach init");
    close(sender);
    close(pair[1]);
    return pair[0];
}

/* Move some bytes in one direction, and return false once either end has closed. */
static bool relay(struct buffer *buffer, int source, int sink) {
    if (!buffer_size(buffer) && is_ready(source)) {
        ssize_t count = buffer_read(buffer, source, COPY_BYTES);
        if (count == 0 || (count < 0 && !should_retry()))
            return false;
    }
    if (buffer_size(buffer) && buffer_write(buffer, sink) < 0 && !should_retry())
        return false;
    if (buffer_size(buffer))
        watch(sink, POLLOUT);
    else
        watch(source, POLLIN);
    return true;
}

int run_bridge(char **argv) {
    static struct buffer requests, responses;
    set_title(argv, "rewarm-init bridge");
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTERM, SIG_IGN); /* Calls last through a stop's grace period. */
    read_key();
    int init = connect_to_init();
    fcntl(init, F_SETFL, O_NONBLOCK);
    fcntl(STDIN_FILENO, F_SETFL, O_NONBLOCK);
    fcntl(STDOUT_FILENO, F_SETFL, O_NONBLOCK);
    while (relay(&requests, STDIN_FILENO, init) && relay(&responses, init, STDOUT_FILENO))
        wait_for_events();
    return 0;
}
