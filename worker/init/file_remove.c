/* Removing a file or a tree of any depth, a few entries per turn, without following links. */
#include "init.h"

enum { ENTRIES_PER_STEP = 128, MAX_OPEN_LEVELS = 16 };

/* A directory on the way down. Only the innermost levels stay open. */
struct level {
    struct level *parent;
    DIR *directory;
    dev_t device;
    ino_t inode;
    char name[];
};

struct removal {
    struct location top;
    struct level *innermost;
};

static int level_fd(const struct removal *removal, const struct level *level) {
    return level ? dirfd(level->directory) : removal->top.directory;
}

static DIR *open_directory(int parent, const char *name, struct stat *status) {
    int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *directory = fd >= 0 && fstat(fd, status) == 0 ? fdopendir(fd) : NULL;
    if (!directory)
        close_fd(&fd);
    return directory;
}

static void close_level(struct level *level) {
    if (level->directory)
        closedir(level->directory);
    level->directory = NULL;
}

static bool descend(struct removal *removal, const char *name) {
    struct stat status;
    DIR *directory = open_directory(level_fd(removal, removal->innermost), name, &status);
    if (!directory)
        return false;
    struct level *level = check_allocation(malloc(sizeof *level + strlen(name) + 1));
    *level = (struct level){removal->innermost, directory, status.st_dev, status.st_ino};
    strcpy(level->name, name);
    removal->innermost = level;
    for (int i = 0; level && i < MAX_OPEN_LEVELS; i++)
        level = level->parent;
    if (level)
        close_level(level);
    return true;
}

/* Leave the innermost directory, which has been emptied, and remove it. */
static bool ascend(struct removal *removal) {
    struct level *level = removal->innermost, *parent = level->parent;
    if (parent && !parent->directory) {
        struct stat status;
        if (!(parent->directory = open_directory(dirfd(level->directory), "..", &status)))
            return false;
        /* If the tree was moved meanwhile, ".." is a directory that must not be touched. */
        if (status.st_dev != parent->device || status.st_ino != parent->inode) {
            errno = EBUSY;
            return false;
        }
    }
    close_level(level);
    bool is_removed =
        unlinkat(level_fd(removal, parent), level->name, AT_REMOVEDIR) == 0 || errno == ENOENT;
    removal->innermost = parent;
    free(level);
    return is_removed;
}

/* Remove a file or an empty directory, or descend into a directory that has contents. */
static bool remove_entry(struct removal *removal, const char *name, bool is_recursive) {
    int parent = level_fd(removal, removal->innermost);
    struct stat status;
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return false;
    if (unlinkat(parent, name, S_ISDIR(status.st_mode) ? AT_REMOVEDIR : 0) == 0)
        return true;
    return is_recursive && (errno == ENOTEMPTY || errno == EEXIST) && descend(removal, name);
}

static void finish_removal(struct call *call, bool existed) {
    put_number(begin_frame(call, FRAME_DONE), existed);
    end_frame();
}

static void open_remove(struct call *call, struct reader *request) {
    struct removal *removal = call->state = NEW(struct removal);
    char *path = take_string(request);
    bool is_recursive = take_number(request);
    strip_slashes(path);
    bool exists = locate_existing(path, TO_CHANGE, &removal->top);
    if (exists && is_dot_entry(removal->top.name)) {
        fail_call(call, CAUSE_FILE, EINVAL);
    } else if (!exists || !remove_entry(removal, removal->top.name, is_recursive)) {
        if (errno == ENOENT || errno == ENOTDIR)
            finish_removal(call, false);
        else
            fail_call(call, CAUSE_FILE, errno);
    }
}

static void step_remove(struct call *call) {
    struct removal *removal = call->state;
    for (int i = 0; i < ENTRIES_PER_STEP && removal->innermost; i++) {
        struct dirent *entry = readdir(removal->innermost->directory);
        if (entry && is_dot_entry(entry->d_name))
            continue;
        if (entry ? !remove_entry(removal, entry->d_name, true) && errno != ENOENT
                  : !ascend(removal)) {
            fail_call(call, CAUSE_FILE, errno);
            return;
        }
    }
    if (removal->innermost)
        wake_in(0);
    else
        finish_removal(call, true);
}

static void close_remove(struct call *call) {
    struct removal *removal = call->state;
    close_fd(&removal->top.directory);
    for (struct level *level; (level = removal->innermost); free(level)) {
        removal->innermost = level->parent;
        close_level(level);
    }
}

const struct handler remove_file_handler = {open_remove, step_remove, close_remove, true};
