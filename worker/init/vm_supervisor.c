/* The supervisor: PID 1 of a microVM. It starts init and relays its streams, as a runtime would.
 *
 * It talks to the worker through virtio serial ports, whose other ends are in
 * rewarm_worker/drivers/qemu/ports.py. A snapshot keeps its supervisor, so a change to this
 * exchange needs a new spec_version. */
#include "init.h"

#include <linux/random.h>
#include <sys/ioctl.h>
#include <sys/reboot.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <time.h>

enum port { PORT_STDOUT = 1, PORT_STDERR, PORT_STATUS, PORT_CONTROL, PORT_STREAM, PORT_COUNT };
enum order { ORDER_PING = 1, ORDER_RUN, ORDER_FREEZE, ORDER_SIGNAL };
enum { ORDER_BYTES = 1024, MARK_BYTES = 32, GREETING_BYTES = 48, ENTROPY_BYTES = 64 };
enum { COPY_BYTES = 256 << 10, RETRY_MS = 5, HANG_UP_DELAY_MS = 1000 };

static int ports[PORT_COUNT];
static int outputs[] = {[PORT_STDOUT] = -1, [PORT_STDERR] = -1}; /* The sandbox's pipes. */
static pid_t init_pid;

/* The worker's stream to init. A port shows no reliable boundary between two connections, so each
 * begins with a greeting: the launch's secret mark, and bytes that are its own. The worker then
 * waits until the greeting comes back. */
static struct {
    char mark[MARK_BYTES + 1];
    char latest[GREETING_BYTES]; /* The last bytes that the worker has sent. */
    bool awaits_init;
    int init;
    struct buffer requests, responses;
} stream = {.init = -1};

static void open_ports(void) {
    for (int port = PORT_STDOUT; port < PORT_COUNT; port++) {
        char *path = format("/dev/vport0p%d", port);
        while ((ports[port] = open(path, O_RDWR | O_CLOEXEC)) < 0)
            poll(NULL, 0, RETRY_MS);
        /* A port that nobody is connected to is always ready, so SIGIO announces a connection. */
        fcntl(ports[port], F_SETOWN, getpid());
        fcntl(ports[port], F_SETFL, port >= PORT_CONTROL ? O_NONBLOCK | O_ASYNC : 0);
    }
}

static bool is_port_connected(enum port port) {
    struct pollfd entry = {.fd = ports[port]};
    return poll(&entry, 1, 0) == 0;
}

/* Copy one read from a pipe to its port, and return whether there was any. */
static bool copy_output(enum port port) {
    static char piece[64 << 10];
    ssize_t count = read(outputs[port], piece, sizeof piece);
    if (count == 0)
        close_fd(&outputs[port]);
    return count > 0 && write_all(ports[port], piece, count);
}

static void drain_outputs(void) {
    while (copy_output(PORT_STDOUT) || copy_output(PORT_STDERR))
        continue;
}

static void hang_up(void) {
    close_fd(&stream.init);
    stream.awaits_init = false;
    buffer_free(&stream.requests);
    buffer_free(&stream.responses);
}

static void receive_requests(void) {
    struct buffer *requests = &stream.requests;
    while (buffer_size(requests) < COPY_BYTES) {
        ssize_t count = buffer_read(requests, ports[PORT_STREAM], COPY_BYTES);
        if (count <= 0)
            return;
        size_t kept = MAX(GREETING_BYTES - count, 0), added = GREETING_BYTES - kept;
        memmove(stream.latest, stream.latest + added, kept);
        memcpy(stream.latest + kept, requests->data + requests->end - added, added);
        if (init_pid && !memcmp(stream.latest, stream.mark, MARK_BYTES)) {
            hang_up();
            put_bytes(&stream.responses, stream.latest, GREETING_BYTES);
            stream.awaits_init = true;
        } else if (stream.init < 0) {
            buffer_free(requests);
        }
    }
}

static void flush(struct buffer *buffer, int fd) {
    while (buffer_size(buffer) && buffer_write(buffer, fd) > 0)
        continue;
    if (buffer_size(buffer))
        watch(fd, POLLOUT);
}

static void step_stream(void) {
    /* News of a connection can lag behind its data, so a port may seem closed for a moment. */
    static int64_t hang_up_time;
    if (!is_port_connected(PORT_STREAM)) {
        hang_up_time = hang_up_time ?: running_time() + HANG_UP_DELAY_MS;
        if (stream.init >= 0 && is_due(hang_up_time))
            hang_up();
        return;
    }
    hang_up_time = 0;
    receive_requests();
    if (stream.awaits_init)
        stream.awaits_init = (stream.init = try_reach_init(init_pid, false)) < 0;
    if (stream.awaits_init)
        wake_in(RETRY_MS);
    if (stream.init >= 0 && !buffer_size(&stream.responses) &&
        buffer_read(&stream.responses, stream.init, COPY_BYTES) == 0)
        hang_up();
    flush(&stream.requests, stream.init);
    flush(&stream.responses, ports[PORT_STREAM]);
    if (buffer_size(&stream.requests) < COPY_BYTES)
        watch(ports[PORT_STREAM], POLLIN);
    if (stream.init >= 0 && !buffer_size(&stream.responses))
        watch(stream.init, POLLIN);
}

static bool has_line(const char *path, const char *line) {
    char text[STATUS_BYTES];
    return find_status_field(path, line, text);
}

static bool has_next_order(void) {
    struct pollfd entry = {.fd = ports[PORT_CONTROL], .events = POLLIN};
    return poll(&entry, 1, 0) > 0 && entry.revents & POLLIN;
}

/* Stop the sandbox, so that after a restore nothing runs until `run` has set the clock and seed. */
static void freeze(void) {
    hang_up();
    write_text(VM_CGROUP "/cgroup.freeze", "1");
    /* If a process cannot be frozen, the worker gives up, and its next order must get through. */
    while (!has_line(VM_CGROUP "/cgroup.events", "frozen 1") && !has_next_order())
        poll(NULL, 0, 1);
    drain_outputs(); /* Otherwise every clone would print it again. */
}

static void reseed(const char *entropy) {
    struct {
        int bits, size;
        char bytes[ENTROPY_BYTES];
    } seed = {4 * ENTROPY_BYTES, ENTROPY_BYTES, {0}};
    memcpy(seed.bytes, entropy, MIN(strlen(entropy), sizeof seed.bytes));
    int fd = open("/dev/urandom", O_WRONLY);
    if (ioctl(fd, RNDADDENTROPY, &seed) < 0 || ioctl(fd, RNDRESEEDCRNG) < 0)
        die("reseed the kernel's random numbers");
    close(fd);
}

/* Set what differs between launches, and then start the sandbox or thaw it. */
static void run(struct reader *order) {
    int64_t now = take_number(order);
    clock_settime(CLOCK_REALTIME, &(struct timespec){now / 1000000000, now % 1000000000});
    reseed(take_string(order));
    snprintf(stream.mark, sizeof stream.mark, "%s", take_string(order));
    write_text(VM_RESOLVERS, take_string(order));
    write_text(VM_CGROUP "/cgroup.freeze", "0");
    if (init_pid)
        return;
    int output[2], errors[2];
    if (pipe2(output, O_CLOEXEC) < 0 || pipe2(errors, O_CLOEXEC) < 0)
        die("create a pipe");
    init_pid = start_init(output[1], errors[1]);
    close(output[1]);
    close(errors[1]);
    fcntl(outputs[PORT_STDOUT] = output[0], F_SETFL, O_NONBLOCK);
    fcntl(outputs[PORT_STDERR] = errors[0], F_SETFL, O_NONBLOCK);
}

/* Carry out an order, and answer with the id that it began with. */
static void step_control(void) {
    static struct buffer content, answers;
    if (!is_port_connected(PORT_CONTROL))
        return;
    watch(ports[PORT_CONTROL], POLLIN);
    while (buffer_read(&content, ports[PORT_CONTROL], ORDER_BYTES - content.end) > 0) {
        if (content.end < ORDER_BYTES)
            continue;
        struct reader order = {content.data, content.data + content.end, false};
        int64_t id = take_number(&order), kind = take_number(&order);
        if (kind == ORDER_RUN)
            run(&order);
        else if (kind == ORDER_FREEZE)
            freeze();
        else if (kind == ORDER_SIGNAL && init_pid)
            kill(init_pid, take_number(&order));
        put_number(&answers, id);
        content.end = 0;
    }
    flush(&answers, ports[PORT_CONTROL]);
}

static _Noreturn void power_off(int status) {
    drain_outputs();
    step_stream();
    dprintf(ports[PORT_STATUS], "%d %d\n", to_exit_code(status),
            !has_line(VM_CGROUP "/memory.events", "oom_kill 0"));
    reboot(RB_AUTOBOOT); /* QEMU exits instead. */
    die("power off");
}

_Noreturn void supervise(void) {
    sigset_t wanted;
    sigfillset(&wanted);
    sigprocmask(SIG_SETMASK, &wanted, NULL);
    int signals = signalfd(-1, &wanted, SFD_NONBLOCK | SFD_CLOEXEC), status;
    boot_machine();
    open_ports();
    for (;;) {
        wait_for_events();
        for (struct signalfd_siginfo signal; read(signals, &signal, sizeof signal) > 0;)
            continue;
        watch(signals, POLLIN);
        if (init_pid && waitpid(init_pid, &status, WNOHANG) > 0)
            power_off(status);
        step_control();
        step_stream();
        for (int port = PORT_STDOUT; port <= PORT_STDERR; port++) {
            if (outputs[port] >= 0 && is_ready(outputs[port]))
                copy_output(port);
            if (outputs[port] >= 0)
                watch(outputs[port], POLLIN);
        }
    }
}
