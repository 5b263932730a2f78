/* `rewarm-init watch DIRECTORY RECURSIVE IDLE_SECONDS`: an ordinary process that prints changes.
 *
 * A record is a letter, a path relative to the directory, and a NUL: Create, Write, Attributes,
 * Delete or Rename. Standard input is copied to the output, behind every change that came before it,
 * so a reader can mark its place. The first record is the mark "M", once the watch has begun.
 * The process ends after IDLE_SECONDS without input, unless that is 0. */
#include "init.h"

#include <sys/inotify.h>

#define EVENTS (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_EXCL_UNLINK)

static int inotify, root;
static const char *top;
static bool is_recursive;
static char **prefixes; /* By watch descriptor: "" for the directory itself, or else "PATH/". */
static int prefix_count;

static void print_record(char kind, const char *path) { printf("%c%s%c", kind, path, 0); }

static void remember(int descriptor, const char *prefix) {
    if (descriptor >= prefix_count) {
        prefixes = check_allocation(realloc(prefixes, 2 * (descriptor + 1) * sizeof *prefixes));
        while (prefix_count < 2 * (descriptor + 1))
            prefixes[prefix_count++] = NULL;
    }
    free(prefixes[descriptor]);
    prefixes[descriptor] = prefix ? format("%s", prefix) : NULL;
}

/* Watch a directory and those in it. A new one may have been filled already, so report its files. */
static int add_tree(const char *prefix, bool is_new) {
    char *path = format("%s/./%s", top, prefix);
    path[strlen(path) - 1] = '\0'; /* A final slash would follow a link. */
    int descriptor = inotify_add_watch(inotify, path, EVENTS | IN_ONLYDIR | IN_DONT_FOLLOW);
    if (descriptor >= 0)
        remember(descriptor, prefix);
    else if (!*prefix || (errno != ENOENT && errno != ENOTDIR))
        die("watch a directory");
    DIR *directory = descriptor >= 0 && is_recursive ? opendir(path) : NULL;
    for (struct dirent *entry; directory && (entry = readdir(directory));) {
        const char *name = entry->d_name;
        struct stat status;
        if (is_dot_entry(name) || is_temporary_name(name) ||
            fstatat(dirfd(directory), name, &status, AT_SYMLINK_NOFOLLOW) < 0)
            continue;
        char *child = format("%s%s", prefix, name), *child_prefix = format("%s/", child);
        if (is_new)
            print_record('C', child);
        if (is_new && S_ISREG(status.st_mode) && status.st_size)
            print_record('W', child);
        if (S_ISDIR(status.st_mode))
            add_tree(child_prefix, is_new);
        free(child);
        free(child_prefix);
    }
    if (directory)
        closedir(directory);
    free(path);
    return descriptor;
}

static void remove_tree(const char *prefix) {
    for (int descriptor = 0; descriptor < prefix_count; descriptor++)
        if (prefixes[descriptor] && !strncmp(prefixes[descriptor], prefix, strlen(prefix))) {
            inotify_rm_watch(inotify, descriptor);
            remember(descriptor, NULL);
        }
}

static void print_event(const struct inotify_event *event, const char *path) {
    /* WriteFile renames a temporary file into place. That shows as the writing of the real one. */
    static uint32_t upload_cookie;
    if (is_temporary_name(event->name)) {
        upload_cookie = event->mask & IN_MOVED_FROM ? event->cookie : upload_cookie;
        return;
    }
    bool is_upload = event->mask & IN_MOVED_TO && event->cookie == upload_cookie;
    if (event->mask & (IN_CREATE | IN_MOVED_TO))
        print_record('C', path);
    if (event->mask & IN_ATTRIB || is_upload)
        print_record('A', path);
    if (event->mask & IN_MODIFY || is_upload)
        print_record('W', path);
    if (event->mask & IN_DELETE)
        print_record('D', path);
    if (event->mask & IN_MOVED_FROM)
        print_record('R', path);
}

static void handle_event(const struct inotify_event *event) {
    errno = EOVERFLOW;
    if (event->mask & IN_Q_OVERFLOW)
        die("keep up with the changes");
    if (event->mask & IN_IGNORED && event->wd == root)
        print_record('D', ".");
    if (event->mask & IN_IGNORED)
        remember(event->wd, NULL);
    if (!event->len || !*event->name || !prefixes[event->wd])
        return;
    char *path = format("%s%s", prefixes[event->wd], event->name), *prefix = format("%s/", path);
    print_event(event, path);
    if (is_recursive && event->mask & IN_ISDIR && event->mask & IN_MOVED_FROM)
        remove_tree(prefix);
    if (is_recursive && event->mask & IN_ISDIR && event->mask & (IN_CREATE | IN_MOVED_TO))
        add_tree(prefix, event->mask & IN_CREATE);
    free(path);
    free(prefix);
}

static void read_events(void) {
    static char events[64 << 10] __attribute__((aligned(__alignof__(struct inotify_event))));
    for (ssize_t size; (size = read(inotify, events, sizeof events)) > 0;)
        for (char *next = events; next < events + size;) {
            const struct inotify_event *event = (const struct inotify_event *)next;
            handle_event(event);
            next += sizeof *event + event->len;
        }
}

int run_watcher(const char *directory, bool recursive, unsigned idle_seconds) {
    top = directory;
    is_recursive = recursive;
    if ((inotify = inotify_init1(IN_NONBLOCK)) < 0)
        die("watch the directory");
    root = add_tree("", false);
    print_record('M', "");
    alarm(idle_seconds);
    while (fflush(stdout) == 0) {
        struct pollfd sources[] = {{STDIN_FILENO, POLLIN, 0}, {inotify, POLLIN, 0}};
        char marks[PIPE_BUF];
        poll(sources, 2, -1);
        ssize_t size = sources[0].revents ? read(STDIN_FILENO, marks, sizeof marks) : -1;
        read_events();
        if (size == 0)
            return 0;
        if (size > 0) {
            fwrite(marks, 1, size, stdout);
            alarm(idle_seconds);
        }
    }
    return 1;
}
