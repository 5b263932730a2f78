/* Memory, descriptors and paths. */
#include "init.h"

#include <stdarg.h>
#include <sys/random.h>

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

/* Create the missing directories above an absolute path, and give them to an owner. */
bool make_parents(char *path, uid_t uid, gid_t gid) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        bool exists = access(path, F_OK) == 0;
        if (!exists && mkdir(path, 0755) == 0)
            exists = lchown(path, uid, gid) == 0 || errno == EPERM;
        else if (!exists)
            exists = errno == EEXIST;
        *slash = '/';
        if (!exists)
            return false;
    }
    return true;
}

/* Return an unused path in the same directory as an absolute path. */
char *temporary_path(const char *neighbor) {
    unsigned long long suffix;
    fill_random(&suffix, sizeof suffix);
    return format("%.*s/.rewarm-%016llx", (int)(strrchr(neighbor, '/') - neighbor), neighbor,
                  suffix);
}

/* Create a private file that can be renamed to `neighbor`. On failure `*path` is NULL. */
int create_temporary(const char *neighbor, char **path) {
    *path = temporary_path(neighbor);
    int fd = open(*path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0) {
        free(*path);
        *path = NULL;
    }
    return fd;
}
