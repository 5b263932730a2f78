/* The simple calls on files: stat, read, make a directory and move. */
#include "init.h"

/* Append a file's description. `path` is relative to `directory`, and gives the name. */
void put_file(struct buffer *frame, const struct stat *status, int directory, const char *path) {
    char target[PATH_MAX] = "";
    if (S_ISLNK(status->st_mode))
        (void)!readlinkat(directory, path, target, sizeof target - 1);
    const char *end = path + strlen(path), *name;
    while (end > path && end[-1] == '/')
        end--;
    for (name = end; name > path && name[-1] != '/';)
        name--;
    put_bytes(frame, name, end - name);
    put_string(frame, "");
    put_string(frame, target);
    put_number(frame, status->st_mode);
    put_number(frame, status->st_size);
    put_number(frame, status->st_uid);
    put_number(frame, status->st_gid);
    put_number(frame, status->st_mtim.tv_sec);
    put_number(frame, status->st_mtim.tv_nsec);
}

static void send_status(struct call *call, const char *path, int flags) {
    struct stat status;
    if (fstatat(AT_FDCWD, path, &status, flags) < 0) {
        fail_call(call, CAUSE_FILE, errno);
        return;
    }
    put_file(begin_frame(call, FRAME_DONE), &status, AT_FDCWD, path);
    end_frame();
}

void finish_with_file(struct call *call, const char *path) {
    send_status(call, path, AT_SYMLINK_NOFOLLOW);
}

static void open_stat(struct call *call, struct reader *request) {
    const char *path = call->state = resolve_path(take_string(request));
    send_status(call, path, take_number(request) ? 0 : AT_SYMLINK_NOFOLLOW);
}

static void open_read(struct call *call, struct reader *request) {
    char *path = resolve_path(take_string(request));
    int *fd = call->state = NEW(int);
    call->offset = take_number(request);
    /* Opening a FIFO or a device has side effects, so check before as well as after. */
    struct stat status;
    bool exists = stat(path, &status) == 0;
    *fd = -1;
    if (exists && S_ISREG(status.st_mode)) {
        *fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
        exists = *fd >= 0 && fstat(*fd, &status) == 0;
    }
    if (!exists || S_ISDIR(status.st_mode)) {
        fail_call(call, CAUSE_FILE, exists ? EISDIR : errno);
    } else if (!S_ISREG(status.st_mode)) {
        fail_call(call, CAUSE_NOT_REGULAR, 0);
    } else {
        put_file(begin_frame(call, FRAME_STARTED), &status, AT_FDCWD, path);
        end_frame();
    }
    free(path);
}

static void step_read(struct call *call) {
    static char chunk[MAX_DATA_BYTES];
    int64_t size = output_allowance(call);
    if (!size)
        return;
    ssize_t count = pread(*(int *)call->state, chunk, size, call->offset);
    if (count > 0)
        send_data(call, false, chunk, count);
    else if (count == 0)
        finish_call(call);
    else if (errno == EINTR)
        wake_in(0);
    else
        fail_call(call, CAUSE_FILE, errno);
}

static void close_read(struct call *call) { close_fd(call->state); }

static void open_make_directory(struct call *call, struct reader *request) {
    char *path = call->state = resolve_path(take_string(request));
    int64_t mode = take_number(request);
    const char *owner = take_string(request);
    struct user user;
    if (!find_user(*owner ? owner : sandbox.user, &user)) {
        fail_call(call, CAUSE_USER, 0);
        return;
    }
    for (size_t length = strlen(path); length > 1 && path[length - 1] == '/';)
        path[--length] = '\0';

    struct stat status;
    bool is_new = stat(path, &status) < 0;
    bool is_done = !is_new || (make_parents(path, user.uid, user.gid) &&
                               (mkdir(path, 0755) == 0 || errno == EEXIST));
    int fd = is_done ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (is_done && fd < 0 && (errno == ENOTDIR || errno == ENOENT))
        errno = EEXIST;
    is_done = fd >= 0;
    if (is_done && (is_new || *owner))
        is_done = fchown(fd, user.uid, user.gid) == 0 || (errno == EPERM && !*owner);
    if (is_done && (mode < 0 || fchmod(fd, mode) == 0) && fstat(fd, &status) == 0) {
        struct buffer *frame = begin_frame(call, FRAME_DONE);
        put_file(frame, &status, AT_FDCWD, path);
        put_number(frame, is_new);
        end_frame();
    } else {
        fail_call(call, CAUSE_FILE, errno);
    }
    close_fd(&fd);
}

static void open_move(struct call *call, struct reader *request) {
    char *path = resolve_path(take_string(request));
    char *new_path = resolve_path(take_string(request));
    if (rename(path, new_path) == 0)
        finish_with_file(call, new_path);
    else
        fail_call(call, CAUSE_FILE, errno);
    free(path);
    free(new_path);
}

const struct handler stat_file_handler = {.open = open_stat};
const struct handler read_file_handler = {open_read, step_read, close_read, true};
const struct handler make_directory_handler = {.open = open_make_directory};
const struct handler move_file_handler = {.open = open_move};
