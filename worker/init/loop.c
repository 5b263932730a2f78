/* Waiting for descriptors and deadlines.
 *
 * Nothing is registered for longer than one turn, so nothing needs to be unregistered. Every
 * descriptor is non-blocking, so stale readiness costs only an EAGAIN. */
#include "init.h"

#include <time.h>

enum { MAX_DESCRIPTORS = 1 << 16, MAX_SLEEP_MS = 1000 };

static struct pollfd *watched;
static size_t watched_count, watched_capacity;
static uint8_t ready[MAX_DESCRIPTORS / 8];
static int timeout = 0;
static int64_t elapsed, last_reading;

void watch(int fd, short events) {
    if (watched_count == watched_capacity) {
        watched_capacity = MAX(16, 2 * watched_capacity);
        watched = check_allocation(realloc(watched, watched_capacity * sizeof *watched));
    }
    watched[watched_count++] = (struct pollfd){.fd = fd, .events = events};
}

void wake_in(int64_t milliseconds) {
    milliseconds = MAX(0, MIN(milliseconds, MAX_SLEEP_MS));
    if (timeout < 0 || milliseconds < timeout)
        timeout = milliseconds;
}

/* Advance the clock. While a deadline is pending, a turn takes at most MAX_SLEEP_MS. A much longer
 * one means that the sandbox was paused or in a snapshot, and that time is not counted. */
static void advance_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t reading = now.tv_sec * 1000 + now.tv_nsec / 1000000;
    elapsed += MAX(0, MIN(reading - last_reading, 2 * MAX_SLEEP_MS));
    last_reading = reading;
}

void wait_for_events(void) {
    memset(ready, 0, sizeof ready);
    if (poll(watched, watched_count, timeout) > 0)
        for (struct pollfd *entry = watched; entry < watched + watched_count; entry++)
            if (entry->revents && entry->fd < MAX_DESCRIPTORS)
                ready[entry->fd / 8] |= 1 << entry->fd % 8;
    watched_count = 0;
    timeout = -1;
    advance_clock();
}

bool is_ready(int fd) { return fd >= MAX_DESCRIPTORS || ready[fd / 8] >> fd % 8 & 1; }

/* Return the milliseconds for which the sandbox has run, from an arbitrary start. */
int64_t running_time(void) { return elapsed; }

/* Return whether a deadline has passed. If not, arrange to wake up for it. */
bool is_due(int64_t deadline) {
    if (deadline > elapsed)
        wake_in(deadline - elapsed);
    return deadline <= elapsed;
}
