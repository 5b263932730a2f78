/* Tunnels: TCP connections to the sandbox's own ports, whose bytes a call carries both ways. */
#include "init.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

/* A server that listens on "localhost" or on the sandbox's host name has one of these. */
static const char *const addresses[] = {"127.0.0.1", "::1", "127.0.1.1"};

struct tunnel {
    int fd, port;
    size_t attempts;
    bool is_connected;
};

static bool begin_connect(struct tunnel *tunnel, const char *address) {
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(tunnel->port)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(tunnel->port)};
    bool is_v6 = inet_pton(AF_INET6, address, &v6.sin6_addr);
    inet_pton(AF_INET, address, &v4.sin_addr);
    tunnel->fd = socket(is_v6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (tunnel->fd < 0)
        return false;
    setsockopt(tunnel->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    int result = is_v6 ? connect(tunnel->fd, (struct sockaddr *)&v6, sizeof v6)
                       : connect(tunnel->fd, (struct sockaddr *)&v4, sizeof v4);
    return result == 0 || errno == EINPROGRESS;
}

/* Try the next address, and fail the call if none is left. */
static void connect_next(struct call *call, struct tunnel *tunnel) {
    while (tunnel->attempts < sizeof addresses / sizeof *addresses) {
        close_fd(&tunnel->fd);
        if (begin_connect(tunnel, addresses[tunnel->attempts++]))
            return;
        if (tunnel->fd < 0 && errno != EAFNOSUPPORT) {
            fail_call(call, CAUSE_SYSTEM, errno);
            return;
        }
    }
    fail_call(call, CAUSE_PORT_CLOSED, 0);
}

static void open_tunnel(struct call *call, struct reader *request) {
    struct tunnel *tunnel = call->state = NEW(struct tunnel);
    *tunnel = (struct tunnel){.fd = -1, .port = take_number(request)};
    call->output_window = TUNNEL_WINDOW;
    connect_next(call, tunnel);
}

static void finish_connect(struct call *call, struct tunnel *tunnel) {
    struct pollfd entry = {.fd = tunnel->fd, .events = POLLOUT};
    int error = 0;
    if (poll(&entry, 1, 0) <= 0) {
        watch(tunnel->fd, POLLOUT);
        return;
    }
    getsockopt(tunnel->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (error) {
        connect_next(call, tunnel);
        wake_in(0);
        return;
    }
    tunnel->is_connected = true;
    begin_frame(call, FRAME_STARTED);
    end_frame();
    grant_input(call, TUNNEL_WINDOW - INPUT_WINDOW);
}

/* A server may answer and close without reading. Its answer still counts, so the input is dropped. */
static void write_input(struct call *call, int fd) {
    size_t size = buffer_size(&call->input);
    if (size && buffer_write(&call->input, fd) < 0 && !should_retry())
        buffer_free(&call->input);
    /* Credit goes out in batches, so that a small request costs no extra frame. */
    int64_t owed = TUNNEL_WINDOW - call->input_window - buffer_size(&call->input);
    if (owed >= TUNNEL_WINDOW / 4)
        grant_input(call, owed);
}

static void read_output(struct call *call, int fd) {
    static char chunk[TUNNEL_WINDOW / 2];
    int64_t size = MIN(output_allowance(call), (int64_t)sizeof chunk);
    if (!size || !is_ready(fd))
        return;
    ssize_t count = read(fd, chunk, size);
    if (count > 0) {
        send_data(call, false, chunk, count);
    } else if (count == 0 || !should_retry()) {
        put_number(begin_frame(call, FRAME_DONE), count < 0); /* Whether it was reset. */
        end_frame();
    }
}

static void step_tunnel(struct call *call) {
    struct tunnel *tunnel = call->state;
    if (!tunnel->is_connected) {
        finish_connect(call, tunnel);
        return;
    }
    write_input(call, tunnel->fd);
    read_output(call, tunnel->fd);
    short events = (output_allowance(call) ? POLLIN : 0) | (buffer_size(&call->input) ? POLLOUT : 0);
    if (events && !call->is_over)
        watch(tunnel->fd, events);
}

static void close_tunnel(struct call *call) { close_fd(&((struct tunnel *)call->state)->fd); }

const struct handler connect_handler = {open_tunnel, step_tunnel, close_tunnel, true};
