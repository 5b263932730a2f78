/* Writing a file whole or not at all: into a temporary file, which is then renamed.
 *
 * A file that is itself a mount point cannot be replaced. It is overwritten in place, but only once
 * all the data has arrived. */
#include "init.h"

#include <sys/mman.h>

enum { UPLOAD_WINDOW = 1 << 20, COPY_BYTES = 256 << 10 };

struct upload {
    struct location file;
    char *temporary_name;
    int fd, mounted_fd;
    off_t copied;
    mode_t mode;
    uid_t uid;
    gid_t gid;
    bool requires_owner;
    struct timespec times[2];
};

/* Some mounts have no owners. That is an error only if the caller asked for one. */
static bool is_owner_acceptable(const struct upload *upload, int chown_result) {
    return chown_result == 0 || (errno == EPERM && !upload->requires_owner);
}

/* Set the owner before the mode, because chown clears the setuid bit. */
static bool set_attributes(const struct upload *upload, int fd) {
    return is_owner_acceptable(upload, fchown(fd, upload->uid, upload->gid)) &&
           fchmod(fd, upload->mode) == 0 &&
           (upload->times[1].tv_nsec == UTIME_OMIT || futimens(fd, upload->times) == 0);
}

static bool rename_temporary(const struct upload *upload) {
    const struct location *file = &upload->file;
    return renameat(file->directory, upload->temporary_name, file->directory, file->name) == 0;
}

static bool write_symlink(struct upload *upload, const char *target) {
    const char *name = upload->temporary_name = temporary_name();
    int directory = upload->file.directory;
    return symlinkat(target, directory, name) == 0 &&
           is_owner_acceptable(
               upload, fchownat(directory, name, upload->uid, upload->gid, AT_SYMLINK_NOFOLLOW)) &&
           utimensat(directory, name, upload->times, AT_SYMLINK_NOFOLLOW) == 0 &&
           rename_temporary(upload);
}

static bool open_temporary(struct upload *upload) {
    upload->fd = create_temporary(upload->file.directory, &upload->temporary_name);
    /* A writable file in a read-only directory is a mount point. */
    if (upload->fd < 0 && errno == EROFS) {
        if (faccessat(upload->file.directory, upload->file.name, W_OK, 0) == 0)
            upload->fd = memfd_create("upload", MFD_CLOEXEC);
        else
            errno = EROFS;
    }
    return upload->fd >= 0;
}

static enum cause prepare(struct upload *upload, const char *path, int64_t mode, const char *owner,
                          bool is_symlink) {
    struct user user;
    if (!find_user(*owner ? owner : sandbox.user, &user))
        return CAUSE_USER;
    errno = EISDIR;
    if (ends_with_slash(path) ||
        !locate(path, TO_CHANGE | (is_symlink ? 0 : FOLLOW_LAST), &user, &upload->file))
        return CAUSE_FILE;
    const struct stat *old = upload->file.exists ? &upload->file.status : NULL;
    errno = EISDIR;
    if (old && S_ISDIR(old->st_mode))
        return CAUSE_FILE;
    if (old && !is_symlink && !S_ISREG(old->st_mode))
        return CAUSE_NOT_REGULAR;
    upload->uid = old && !*owner ? old->st_uid : user.uid;
    upload->gid = old && !*owner ? old->st_gid : user.gid;
    upload->requires_owner = *owner;
    /* As with chown, the setuid and setgid bits do not pass to another owner. */
    bool keeps_owner = old && old->st_uid == upload->uid && old->st_gid == upload->gid;
    mode_t default_mode = old ? old->st_mode & (keeps_owner ? 07777 : 01777) : 0644;
    upload->mode = mode >= 0 ? (mode_t)mode : default_mode;
    return CAUSE_NONE;
}

static void open_write(struct call *call, struct reader *request) {
    struct upload *upload = call->state = NEW(struct upload);
    upload->file.directory = upload->fd = upload->mounted_fd = -1;
    upload->times[0].tv_nsec = UTIME_OMIT;
    const char *path = take_string(request);
    int64_t mode = take_number(request);
    const char *owner = take_string(request), *target = take_string(request);
    upload->times[1].tv_sec = take_number(request);
    int64_t nanoseconds = take_number(request);
    upload->times[1].tv_nsec = nanoseconds < 0 ? UTIME_OMIT : nanoseconds;

    enum cause cause = prepare(upload, path, mode, owner, *target);
    if (cause)
        fail_call(call, cause, errno);
    else if (!(*target ? write_symlink(upload, target) : open_temporary(upload)))
        fail_call(call, CAUSE_FILE, errno);
    else if (*target)
        finish_with_file(call, &upload->file);
    else
        grant_input(call, UPLOAD_WINDOW - INPUT_WINDOW);
}

/* Copy one chunk to the mounted file. Return its size, which is zero at the end, or -1. */
static ssize_t copy_chunk(struct upload *upload) {
    static char chunk[COPY_BYTES];
    ssize_t count = pread(upload->fd, chunk, sizeof chunk, upload->copied);
    if (count < 0 || !write_all(upload->mounted_fd, chunk, count))
        return -1;
    upload->copied += count;
    return count ? count : ftruncate(upload->mounted_fd, upload->copied);
}

static void step_copy(struct call *call) {
    struct upload *upload = call->state;
    ssize_t count = copy_chunk(upload);
    if (count > 0) {
        wake_in(0);
        return;
    }
    if (count == 0 && set_attributes(upload, upload->mounted_fd))
        finish_with_file(call, &upload->file);
    else
        fail_call(call, CAUSE_FILE, errno);
    close_fd(&upload->mounted_fd);
}

static void commit(struct call *call) {
    struct upload *upload = call->state;
    if (upload->temporary_name) {
        if (set_attributes(upload, upload->fd) && rename_temporary(upload)) {
            finish_with_file(call, &upload->file);
            return;
        }
        if (errno != EBUSY && errno != EXDEV) {
            fail_call(call, CAUSE_FILE, errno);
            return;
        }
    }
    upload->mounted_fd = open_location(&upload->file, O_WRONLY);
    if (upload->mounted_fd < 0)
        fail_call(call, CAUSE_FILE, errno);
    wake_in(0);
}

static void step_write(struct call *call) {
    struct upload *upload = call->state;
    size_t size = buffer_size(&call->input);
    if (upload->mounted_fd >= 0) {
        step_copy(call);
    } else if (size && !write_all(upload->fd, call->input.data + call->input.start, size)) {
        fail_call(call, CAUSE_FILE, errno);
    } else {
        call->input.start += size;
        grant_input(call, size);
        if (call->has_all_input)
            commit(call);
    }
}

static void close_write(struct call *call) {
    struct upload *upload = call->state;
    /* A mounted file that is half overwritten must be completed, even without a caller. */
    while (upload->mounted_fd >= 0 && copy_chunk(upload) > 0)
        continue;
    close_fd(&upload->mounted_fd);
    close_fd(&upload->fd);
    if (upload->temporary_name)
        unlinkat(upload->file.directory, upload->temporary_name, 0);
    free(upload->temporary_name);
    close_fd(&upload->file.directory);
}

const struct handler write_file_handler = {open_write, step_write, close_write, true};
