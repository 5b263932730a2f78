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

void finish_with_file(struct call *call, const struct location *location) {
    struct stat status;
    if (fstatat(location->directory, location->name, &status, AT_SYMLINK_NOFOLLOW) < 0) {
        fail_call(call, CAUSE_FILE, errno);
        return;
    }
    put_file(begin_frame(call, FRAME_DONE), &status, location->directory, location->name);
    end_frame();
}

static void open_stat(struct call *call, struct reader *request) {
    const char *path = take_string(request);
    bool follows = take_number(request) || ends_with_slash(path);
    struct location file;
    if (locate_existing(path, follows ? FOLLOW_LAST : 0, &file)) {
        const char *name = S_ISLNK(file.status.st_mode) ? file.name : path;
        put_file(begin_frame(call, FRAME_DONE), &file.status, file.directory, name);
        end_frame();
    } else {
        fail_call(call, CAUSE_FILE, errno);
    }
    close_fd(&file.directory);
}

static void open_read(struct call *call, struct reader *request) {
    const char *path = take_string(request);
    int *fd = call->state = NEW(int);
    call->offset = take_number(request);
    /* Opening a FIFO or a device has side effects, so check before as well as after. */
    struct location file;
    bool exists = locate_existing(path, FOLLOW_LAST | TO_READ, &file);
    struct stat status = file.status;
    *fd = -1;
    if (exists && S_ISREG(status.st_mode)) {
        *fd = open_location(&file, O_RDONLY);
        exists = *fd >= 0 && fstat(*fd, &status) == 0;
    }
    close_fd(&file.directory);
    if (!exists || S_ISDIR(status.st_mode)) {
        fail_call(call, CAUSE_FILE, exists ? EISDIR : errno);
    } else if (!S_ISREG(status.st_mode)) {
        fail_call(call, CAUSE_NOT_REGULAR, 0);
    } else {
        put_file(begin_frame(call, FRAME_STARTED), &status, AT_FDCWD, path);
        end_frame();
    }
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
    char *path = take_string(request);
    int64_t mode = take_number(request);
    const char *owner = take_string(request);
    struct user user;
    if (!find_user(*owner ? owner : sandbox.user, &user)) {
        fail_call(call, CAUSE_USER, 0);
        return;
    }
    strip_slashes(path);

    struct stat status;
    struct location file;
    bool is_done = locate(path, FOLLOW_LAST | (mode >= 0 || *owner ? TO_CHANGE : 0), &user, &file);
    bool is_new = is_done && !file.exists && mkdirat(file.directory, file.name, 0755) == 0;
    is_done = is_done && (file.exists || is_new || errno == EEXIST);
    int fd = is_done ? open_location(&file, O_RDONLY | O_DIRECTORY) : -1;
    close_fd(&file.directory);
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

static bool move(const struct location *from, const struct location *to, bool needs_directory) {
    errno = ENOTDIR;
    return (!needs_directory || S_ISDIR(from->status.st_mode)) &&
           renameat(from->directory, from->name, to->directory, to->name) == 0;
}

static void open_move(struct call *call, struct reader *request) {
    const char *path = take_string(request), *new_path = take_string(request);
    struct location from, to = {.directory = -1};
    if (locate_existing(path, TO_CHANGE, &from) && locate(new_path, TO_CHANGE, NULL, &to) &&
        move(&from, &to, ends_with_slash(new_path)))
        finish_with_file(call, &to);
    else
        fail_call(call, CAUSE_FILE, errno);
    close_fd(&from.directory);
    close_fd(&to.directory);
}

const struct handler stat_file_handler = {.open = open_stat};
const struct handler read_file_handler = {open_read, step_read, close_read, true};
const struct handler make_directory_handler = {.open = open_make_directory};
const struct handler move_file_handler = {.open = open_move};
