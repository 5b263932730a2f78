/* The newest output of a process, with stdout and stderr in the order in which they were read. */
#include "init.h"

enum {
    INITIAL_BYTES = 4 << 10,
    GUARANTEED_BYTES = 64 << 10,
    /* Init's memory counts against the sandbox's limit, so rings share a budget. */
    BUDGET_BYTES = 16 << 20,
};

static int64_t allocated;

/* Double a ring that is about to wrap for the first time, if the limit and the budget allow. */
void ring_grow(struct ring *ring, int64_t limit) {
    int64_t capacity = MAX(INITIAL_BYTES, 2 * ring->capacity);
    if (ring->end != ring->capacity || capacity > limit)
        return;
    if (capacity > GUARANTEED_BYTES && allocated + ring->capacity > BUDGET_BYTES)
        return;
    ring->data = check_allocation(realloc(ring->data, capacity));
    ring->is_stderr = check_allocation(realloc(ring->is_stderr, capacity / 8));
    allocated += capacity - ring->capacity;
    ring->capacity = capacity;
}

static bool get_bit(const uint8_t *bits, int64_t index) { return bits[index / 8] >> index % 8 & 1; }

static void set_bits(uint8_t *bits, int64_t index, int64_t end, bool value) {
    while (index < end) {
        int64_t whole_bytes = index % 8 ? 0 : (end - index) / 8;
        if (whole_bytes)
            memset(bits + index / 8, value ? 0xff : 0, whole_bytes);
        else
            bits[index / 8] = (bits[index / 8] & ~(1 << index % 8)) | value << index % 8;
        index += MAX(1, 8 * whole_bytes);
    }
}

/* Append up to `size` bytes from a descriptor, in place of the oldest if the ring is full. */
ssize_t ring_read(struct ring *ring, int fd, bool is_stderr, int64_t size) {
    int64_t index = ring->end % ring->capacity;
    ssize_t count = read(fd, ring->data + index, MIN(size, ring->capacity - index));
    if (count > 0) {
        set_bits(ring->is_stderr, index, index + count, is_stderr);
        ring->end += count;
        ring->start = MAX(ring->start, ring->end - ring->capacity);
    }
    return count;
}

/* Return how many bytes from `offset`, up to `size`, are contiguous and of one stream. */
int64_t ring_peek(const struct ring *ring, int64_t offset, int64_t size, bool *is_stderr) {
    int64_t first = offset % ring->capacity, index = first;
    int64_t end = MIN(ring->capacity, first + MIN(size, ring->end - offset));
    *is_stderr = get_bit(ring->is_stderr, first);
    while (index < end && get_bit(ring->is_stderr, index) == *is_stderr)
        index += ring->is_stderr[index / 8] == (*is_stderr ? 0xff : 0) ? 8 - index % 8 : 1;
    return MIN(index, end) - first;
}

/* Discard the contents. The offsets stay, so a reader learns how much it has lost. */
void ring_free(struct ring *ring) {
    free(ring->data);
    free(ring->is_stderr);
    allocated -= ring->capacity;
    *ring = (struct ring){.start = ring->end, .end = ring->end};
}
