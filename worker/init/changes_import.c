/* `rewarm-init import` applies the records on stdin to a sandbox that has just started.
 *
 * Each directory's record removes all that later records create, so an import can be repeated. */
#include "init.h"

#include <sys/xattr.h>

static char path[PATH_MAX];

static void check_is_own(void) {
    if (is_foreign(path))
        errno = EBUSY, die("replace a mount, whose directory the sandbox has moved");
}

/* Remove the entries of the directory at `path`, except those with these sorted names. */
static void clear_directory(char **kept, size_t count) {
    size_t length = strlen(path);
    DIR *directory = opendir(path);
    if (!directory)
        die("open a directory");
    for (const char *name; (name = next_child(directory, path, length));) {
        if (count && bsearch(&name, kept, count, sizeof *kept, compare_names))
            continue;
        check_is_own();
        struct stat status;
        bool is_directory = lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
        if (is_directory)
            clear_directory(NULL, 0);
        if (unlinkat(AT_FDCWD, path, is_directory ? AT_REMOVEDIR : 0) < 0)
            die("remove a file that the sandbox had deleted");
    }
    closedir(directory);
}

static bool import_directory(const struct buffer *names) {
    check_is_own();
    struct stat status;
    bool exists = lstat(path, &status) == 0;
    if (!exists || !S_ISDIR(status.st_mode))
        return (!exists || unlink(path) == 0) && mkdir(path, 0700) == 0;
    lremovexattr(path, DEFAULT_ACL); /* New entries would inherit it. A later record restores it. */
    struct buffer kept = {0};
    buffer_reserve(&kept, 0);
    for (char *name = names->data; name < names->data + names->end; name += strlen(name) + 1)
        put_bytes(&kept, &name, sizeof name);
    qsort(kept.data, kept.end / sizeof(char *), sizeof(char *), compare_names);
    clear_directory((char **)kept.data, kept.end / sizeof(char *));
    buffer_free(&kept);
    return true;
}

/* Set the owner before the mode, because chown clears the setuid bit. */
static bool import_attributes(const struct buffer *data) {
    struct attributes attributes = {0};
    memcpy(&attributes, data->data, MIN(data->end, sizeof attributes));
    return lchown(path, attributes.uid, attributes.gid) == 0 &&
           (S_ISLNK(attributes.mode) || chmod(path, attributes.mode & 07777) == 0) &&
           utimensat(AT_FDCWD, path, attributes.times, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool import_xattr(const struct buffer *data) {
    size_t start = MIN(strlen(data->data) + 1, data->end);
    return lsetxattr(path, data->data, data->data + start, data->end - start, 0) == 0;
}

static bool import_change(const struct change *change, const struct buffer *data) {
    static int fd = -1; /* The file that the data belongs to. */
    if (change->type != CHANGE_DATA)
        close_fd(&fd);
    switch (change->type) {
    case CHANGE_DIRECTORY:
        return import_directory(data);
    case CHANGE_FILE:
        fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
        return fd >= 0 && ftruncate(fd, change->number) == 0;
    case CHANGE_DATA:
        return lseek(fd, change->number, SEEK_SET) >= 0 && write_all(fd, data->data, data->end);
    case CHANGE_SYMLINK:
        return symlink(data->data, path) == 0;
    case CHANGE_HARD_LINK:
        return linkat(AT_FDCWD, data->data, AT_FDCWD, path, 0) == 0;
    case CHANGE_FIFO:
        return mkfifo(path, 0600) == 0;
    case CHANGE_ATTRIBUTES:
        return import_attributes(data);
    case CHANGE_XATTR:
        return import_xattr(data);
    default:
        errno = EBADMSG;
        return false;
    }
}

int import_changes(void) {
    static struct buffer data;
    read_mounts();
    for (struct change change; take_change(&change, path, &data), change.type != CHANGE_END;)
        if (!import_change(&change, &data))
            die("put a changed file in place");
    return 0;
}
