/* Byte queues, and the fields of a payload. */
#include "init.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are copied as they are");

size_t buffer_size(const struct buffer *buffer) { return buffer->end - buffer->start; }

/* Return space for `size` more bytes at the end. */
char *buffer_reserve(struct buffer *buffer, size_t size) {
    if (buffer->start && (buffer->start == buffer->end || buffer->end + size > buffer->capacity)) {
        memmove(buffer->data, buffer->data + buffer->start, buffer_size(buffer));
        buffer->end -= buffer->start;
        buffer->start = 0;
    }
    if (!buffer->data || buffer->end + size > buffer->capacity) {
        buffer->capacity = MAX(buffer->end + size, buffer->capacity * 3 / 2 + 256);
        buffer->data = check_allocation(realloc(buffer->data, buffer->capacity));
    }
    return buffer->data + buffer->end;
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}

ssize_t buffer_read(struct buffer *buffer, int fd, size_t size) {
    ssize_t count = read(fd, buffer_reserve(buffer, size), size);
    buffer->end += MAX(count, 0);
    return count;
}

ssize_t buffer_write(struct buffer *buffer, int fd) {
    ssize_t count = write(fd, buffer->data + buffer->start, buffer_size(buffer));
    buffer->start += MAX(count, 0);
    return count;
}

void put_bytes(struct buffer *buffer, const void *data, size_t size) {
    memcpy(buffer_reserve(buffer, size), data, size);
    buffer->end += size;
}

void put_number(struct buffer *buffer, int64_t number) {
    put_bytes(buffer, &number, sizeof number);
}

void put_string(struct buffer *buffer, const char *string) {
    put_bytes(buffer, string, strlen(string) + 1);
}

/* A missing field reads as zero or empty, and marks the payload as malformed. */
int64_t take_number(struct reader *reader) {
    int64_t number = 0;
    if (reader->end - reader->next < (ssize_t)sizeof number) {
        reader->is_malformed = true;
        return 0;
    }
    memcpy(&number, reader->next, sizeof number);
    reader->next += sizeof number;
    return number;
}

/* Return a string that points into the payload. */
char *take_string(struct reader *reader) {
    char *string = reader->next, *end = memchr(string, '\0', reader->end - string);
    if (!end) {
        reader->is_malformed = true;
        return "";
    }
    reader->next = end + 1;
    return string;
}

/* Return a NULL-terminated array, which the caller frees. */
char **take_list(struct reader *reader) {
    int64_t count = take_number(reader);
    if (count < 0 || count > reader->end - reader->next) {
        reader->is_malformed = true;
        count = 0;
    }
    char **list = check_allocation(calloc(count + 1, sizeof *list));
    for (int64_t i = 0; i < count; i++)
        list[i] = take_string(reader);
    return list;
}
