/* Following a call's path, one name at a time, so that nothing can redirect it afterwards.
 *
 * Init acts as root, so a user could plant a link that turns a call on the user's own folder into
 * one on /etc. A link that a user owns therefore leads only where that user could go. */
#include "init.h"

enum { MAX_SYMLINKS = 40 };

struct walk {
    char *path, *rest;
    int link_count;
    uid_t link_owner;     /* The user whose link has been followed, or zero. */
    size_t suffix_length; /* How much of the path's end came after that link. */
};

/* Return a path as an absolute one, which the caller frees. */
char *resolve_path(const char *path) {
    return *path == '/' ? format("%s", path) : format("%s/%s", sandbox.working_dir, path);
}

static bool fail(int error) {
    errno = error;
    return false;
}

/* Return whether the link's owner has some access to a file. Its groups do not count. */
static bool may_access(const struct walk *walk, const struct stat *status, int access) {
    return !walk->link_owner || status->st_uid == walk->link_owner || status->st_mode & access ||
           fail(EACCES);
}

static bool may_use(const struct walk *walk, const struct stat *status, int flags) {
    if (flags & TO_CHANGE)
        return may_access(walk, status, 0);
    return !(flags & TO_READ) || may_access(walk, status, S_IROTH);
}

static bool take_name(struct walk *walk, struct location *location) {
    walk->rest += strspn(walk->rest, "/");
    size_t length = strcspn(walk->rest, "/");
    if (length > NAME_MAX)
        return fail(ENAMETOOLONG);
    memcpy(location->name, length ? walk->rest : ".", MAX(length, 1));
    location->name[MAX(length, 1)] = '\0';
    walk->rest += length;
    return true;
}

/* Put a link's target in front of the rest of the path. */
static bool follow_link(struct walk *walk, int link, struct location *location) {
    char target[PATH_MAX] = "";
    uid_t owner = location->status.st_uid;
    if (++walk->link_count > MAX_SYMLINKS)
        return fail(ELOOP);
    if (owner && walk->link_owner && owner != walk->link_owner)
        return fail(EACCES);
    if (readlinkat(link, "", target, sizeof target - 1) < 0)
        return false;
    size_t length = strlen(walk->rest);
    walk->suffix_length = walk->link_owner ? MIN(walk->suffix_length, length) : length;
    walk->link_owner = owner ? owner : walk->link_owner;
    char *path = format("%s%s", target, walk->rest);
    free(walk->path);
    walk->path = walk->rest = path;
    if (*path != '/')
        return true;
    close_fd(&location->directory);
    return (location->directory = open("/", O_PATH | O_CLOEXEC)) >= 0;
}

static int open_entry(struct location *location) {
    int fd = openat(location->directory, location->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd >= 0 && fstat(fd, &location->status) < 0)
        close_fd(&fd);
    return fd;
}

static bool make_parent(const struct location *location, const struct user *owner) {
    if (mkdirat(location->directory, location->name, 0755) < 0)
        return errno == EEXIST;
    /* Some mounts have no owners. */
    return fchownat(location->directory, location->name, owner->uid, owner->gid,
                    AT_SYMLINK_NOFOLLOW) == 0 ||
           errno == EPERM;
}

static bool walk_path(struct walk *walk, int flags, const struct user *creator,
                      struct location *location) {
    for (struct stat parent;;) {
        if (fstat(location->directory, &parent) < 0)
            return false;
        /* A link to the user's own directory gives that user nothing new. */
        if (parent.st_uid == walk->link_owner && strlen(walk->rest) <= walk->suffix_length)
            walk->link_owner = 0;
        if (!may_access(walk, &parent, S_IXOTH) || !take_name(walk, location))
            return false;
        bool is_last = !walk->rest[strspn(walk->rest, "/")];
        int fd = open_entry(location);
        if (fd < 0 && errno == ENOENT && (is_last || creator)) {
            if ((creator || flags & TO_CHANGE) && !may_access(walk, &parent, S_IWOTH))
                return false;
            if (is_last)
                return true;
            fd = make_parent(location, creator) ? open_entry(location) : -1;
        }
        if (fd < 0)
            return false;

        mode_t mode = location->status.st_mode;
        if (S_ISLNK(mode) && (!is_last || flags & FOLLOW_LAST)) {
            bool is_followed = follow_link(walk, fd, location);
            close_fd(&fd);
            if (!is_followed)
                return false;
        } else if (S_ISDIR(mode) && !is_last) {
            close(location->directory);
            location->directory = fd;
        } else {
            close(fd);
            location->exists = true;
            return *walk->rest && !S_ISDIR(mode) ? fail(ENOTDIR)
                                                 : may_use(walk, &location->status, flags);
        }
    }
}

/* Find the directory that holds a path's last name, which need not exist. A `creator` gets the
 * missing directories above it. The caller closes the directory, even on failure. */
bool locate(const char *path, int flags, const struct user *creator, struct location *location) {
    struct walk walk = {.path = resolve_path(path)};
    walk.rest = walk.path;
    *location = (struct location){.directory = open("/", O_PATH | O_CLOEXEC)};
    bool is_found = location->directory >= 0 && walk_path(&walk, flags, creator, location);
    int error = errno;
    free(walk.path);
    errno = error;
    return is_found;
}

bool locate_existing(const char *path, int flags, struct location *location) {
    return locate(path, flags, NULL, location) && (location->exists || fail(ENOENT));
}

/* Open what has been located. A link that has taken its place since is an error. */
int open_location(const struct location *location, int flags) {
    flags |= O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC;
    return openat(location->directory, location->name, flags);
}

bool ends_with_slash(const char *path) { return *path && path[strlen(path) - 1] == '/'; }

void strip_slashes(char *path) {
    for (size_t length = strlen(path); length > 1 && path[length - 1] == '/';)
        path[--length] = '\0';
}
