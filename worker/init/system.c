/* Memory, descriptors, files' names and exit codes. */
#include "init.h"

#include <stdarg.h>
#include <sys/random.h>
#include <sys/wait.h>

_Noreturn void die(const char *action) {
    dprintf(STDERR_FILENO, "rewarm-init: cannot %s: %s\n", action, strerror(errno));
    _exit(125);
}

void *check_allocation(void *memory) {
    if (!memory)
        die("allocate memory");
    return memory;
}

char *format(const char *pattern, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, pattern);
    int length = vasprintf(&text, pattern, arguments);
    va_end(arguments);
    return check_allocation(length < 0 ? NULL : text);
}

/* Close a descriptor if it is open, and leave errno as it was. */
void close_fd(int *fd) {
    int error = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = error;
}

/* Keep every open descriptor but stdio from reaching children. */
void hide_inherited_descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    if (!directory)
        die("read /proc");
    for (struct dirent *entry; (entry = readdir(directory));)
        if (atoi(entry->d_name) > STDERR_FILENO)
            fcntl(atoi(entry->d_name), F_SETFD, FD_CLOEXEC);
    closedir(directory);
}

/* Return whether the last failure was temporary. A restore interrupts even unblockable calls. */
bool should_retry(void) { return errno == EAGAIN || errno == EINTR; }

bool write_all(int fd, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(fd, (const char *)data + done, size - done);
        if (count < 0 && errno != EINTR)
            return false;
        done += MAX(count, 0);
    }
    return true;
}

void fill_random(void *data, size_t size) {
    while (getrandom(data, size, 0) != (ssize_t)size)
        if (errno != EINTR)
            die("get random bytes");
}

/* Replace the command line that ps shows with a shorter one. This overwrites every argument. */
void set_title(char **argv, const char *title) {
    char *start = *argv, *end = start;
    for (; *argv == end; argv++)
        end += strlen(end) + 1;
    memset(start, 0, end - start);
    snprintf(start, end - start, "%s", title);
}

/* Open a small configuration file. A FIFO, a device or a huge file would stall init. */
FILE *open_regular(const char *path) {
    struct stat status;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_size <= 8 << 20)
        return check_allocation(fdopen(fd, "r"));
    close(fd);
    errno = EINVAL;
    return NULL;
}

bool is_dot_entry(const char *name) { return !strcmp(name, ".") || !strcmp(name, ".."); }

/* Compare two elements of an array of strings, for qsort and bsearch. */
int compare_names(const void *left, const void *right) {
    return strcmp(*(char *const *)left, *(char *const *)right);
}

/* Convert a status from waitpid as a shell does: death by a signal is 128 plus its number. */
int to_exit_code(int status) {
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

char *temporary_name(void) {
    unsigned long long suffix;
    fill_random(&suffix, sizeof suffix);
    return format(".rewarm-%016llx", suffix);
}

bool is_temporary_name(const char *name) {
    return !strncmp(name, ".rewarm-", 8) && strspn(name + 8, "0123456789abcdef") == 16 && !name[24];
}

/* Create a private file in a directory. The caller frees `*name`, which is NULL on failure. */
int create_temporary(int directory, char **name) {
    *name = temporary_name();
    int fd = openat(directory, *name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) {
        free(*name);
        *name = NULL;
    }
    return fd;
}
