/* What the export and the import of a sandbox's changed files share: records, and the mounts. */
#include "init.h"

static struct buffer mount_points; /* Strings, one after the other. */
static char *scratch;

void put_change(struct change change, const char *path, const void *data) {
    change.path_size = strlen(path);
    if (fwrite(&change, sizeof change, 1, stdout) != 1 ||
        fwrite(path, 1, change.path_size, stdout) != change.path_size ||
        fwrite(data, 1, change.data_size, stdout) != change.data_size)
        die("send the changes");
}

/* Read a record. Its path and its data each get a NUL at their end. */
void take_change(struct change *change, char path[PATH_MAX], struct buffer *data) {
    errno = EBADMSG;
    if (fread(change, sizeof *change, 1, stdin) != 1 || change->path_size >= PATH_MAX ||
        fread(path, 1, change->path_size, stdin) != change->path_size)
        die("read the changes");
    data->end = 0;
    char *bytes = buffer_reserve(data, (size_t)change->data_size + 1);
    if (fread(bytes, 1, change->data_size, stdin) != change->data_size)
        die("read the changes");
    data->end = change->data_size;
    path[change->path_size] = bytes[change->data_size] = '\0';
}

/* Undo the octal escapes of a path in mountinfo, in place. */
static char *unescape(char *path) {
    char *to = path;
    for (const char *from = path; *from;) {
        unsigned char byte = *from;
        int length = 1;
        sscanf(from, "\\%3hho%n", &byte, &length);
        *to++ = byte;
        from += length;
    }
    *to = '\0';
    return path;
}

/* Read the mounts. Return the real path of /tmp if the runtime has mounted a tmpfs there.
 * gVisor's /proc/mounts would not do, since it leaves the spaces in a path as they are. */
const char *read_mounts(void) {
    static char tmp[PATH_MAX];
    FILE *file = fopen("/proc/self/mountinfo", "r");
    if (!file)
        die("read the mounts");
    bool has_tmp = realpath("/tmp", tmp);
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        int start = 0, end = 0;
        sscanf(line, "%*s %*s %*s %*s %n%*[^ ]%n", &start, &end);
        bool is_tmpfs = strstr(line + end, " - tmpfs ");
        line[end] = '\0';
        put_string(&mount_points, unescape(line + start));
        if (has_tmp && !strcmp(line + start, tmp))
            scratch = is_tmpfs ? tmp : NULL;
    }
    free(line);
    fclose(file);
    return scratch;
}

bool is_mount_point(const char *path) {
    for (size_t i = 0; i < mount_points.end; i += strlen(mount_points.data + i) + 1)
        if (!strcmp(mount_points.data + i, path))
            return true;
    return false;
}

/* Return whether a path is the top of a file system whose files are not the sandbox's own. */
bool is_foreign(const char *path) {
    return strcmp(path, "/") && !(scratch && !strcmp(path, scratch)) && is_mount_point(path);
}

/* Return the name of a directory's next entry, or NULL. `path`, of which `length` bytes name the
 * directory, becomes the entry's path, and at the end the directory's again. */
const char *next_child(DIR *directory, char path[PATH_MAX], size_t length) {
    struct dirent *entry;
    do {
        errno = 0;
        entry = readdir(directory);
    } while (entry && is_dot_entry(entry->d_name));
    if (!entry && errno)
        die("read a directory");
    path[length] = '\0';
    if (!entry)
        return NULL;
    size_t space = PATH_MAX - length;
    if ((size_t)snprintf(path + length, space, length > 1 ? "/%s" : "%s", entry->d_name) >= space)
        errno = ENAMETOOLONG, die("handle a path of 4,096 bytes or more");
    return entry->d_name;
}
