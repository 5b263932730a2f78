/* The sandbox's id, host name and environment, which change when it is restored. */
#include "init.h"

#define ID_PATH "/run/rewarm/sandbox_id"
#define HOSTS_PATH "/etc/hosts"
/* The lines of /etc/hosts that end with this are init's to replace. */
#define HOSTS_TAG " # rewarm\n"

enum { MAX_HOST_NAME = 64 };

struct sandbox sandbox = {.user = "0"};

/* Replace a world-readable file atomically, or in place if it is a mount point. */
static bool replace_file(const char *path, const char *data, size_t size) {
    struct location file;
    char *temporary = NULL;
    bool is_found = locate(path, 0, &(struct user){0}, &file);
    int fd = is_found ? create_temporary(file.directory, &temporary) : -1;
    bool is_written = fd >= 0 && write_all(fd, data, size) && fchmod(fd, 0644) == 0;
    bool is_done =
        is_written && renameat(file.directory, temporary, file.directory, file.name) == 0;
    int error = errno;
    close_fd(&fd);
    if (!is_done && temporary)
        unlinkat(file.directory, temporary, 0);
    if (is_found && !is_done && (is_written || error == EROFS)) {
        fd = open_location(&file, O_WRONLY);
        is_done = fd >= 0 && write_all(fd, data, size) && ftruncate(fd, size) == 0;
        close_fd(&fd);
    }
    free(temporary);
    close_fd(&file.directory);
    errno = error;
    return is_done;
}

static bool line_has_name(const char *line, const char *name) {
    for (line += strspn(line, " \t"); *line && !strchr("#\r\n", *line);
         line += strspn(line, " \t")) {
        size_t length = strcspn(line, " \t#\r\n");
        if (length == strlen(name) && !strncasecmp(line, name, length))
            return true;
        line += length;
    }
    return false;
}

/* Add the names that /etc/hosts lacks, and keep every line that someone else wrote. */
static void update_hosts(const char *id) {
    char host_name[MAX_HOST_NAME + 1] = "";
    gethostname(host_name, sizeof host_name);
    const char *names[] = {"localhost", id, host_name};
    bool is_listed[] = {false, false, !*host_name || !strcmp(host_name, id)};
    FILE *file = open_regular(HOSTS_PATH);
    if (!file && errno != ENOENT)
        return;

    struct buffer text = {0};
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; file && (length = getline(&line, &capacity, file)) > 0;) {
        if (strstr(line, HOSTS_TAG))
            continue;
        put_bytes(&text, line, length);
        put_bytes(&text, "\n", line[length - 1] != '\n');
        for (int i = 0; i < 3; i++)
            is_listed[i] |= line_has_name(line, names[i]);
    }
    free(line);
    if (file)
        fclose(file);
    for (int i = 0; i < 3; i++) {
        char *entry = format("127.0.0.1\t%s" HOSTS_TAG, names[i]);
        put_bytes(&text, entry, is_listed[i] ? 0 : strlen(entry));
        free(entry);
    }
    replace_file(HOSTS_PATH, text.data, text.end);
    buffer_free(&text);
}

/* Publish the id. The host name and /etc/hosts are best effort, since a runtime may forbid them. */
bool set_sandbox_id(const char *id) {
    (void)!sethostname(id, MIN(strlen(id), MAX_HOST_NAME));
    if (!sandbox.keeps_hosts)
        update_hosts(id);
    return replace_file(ID_PATH, id, strlen(id));
}

static void add_environment(char **entries) {
    for (; *entries; entries++) {
        char *equals = strchr(*entries, '=');
        if (equals) {
            *equals = '\0';
            setenv(*entries, equals + 1, true);
            sandbox.keeps_home |= !strcmp(*entries, "HOME");
        }
    }
}

static void open_set_identity(struct call *call, struct reader *request) {
    const char *id = take_string(request);
    char **environment = take_list(request);
    add_environment(environment);
    free(environment);
    if (set_sandbox_id(id))
        finish_call(call);
    else
        fail_call(call, CAUSE_FILE, errno);
}

const struct handler set_identity_handler = {.open = open_set_identity};
