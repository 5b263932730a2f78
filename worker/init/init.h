/* The interfaces between init's files, from the lowest layer to the highest. */
#pragma once
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol.h"

/* Where the worker mounts this program. Only a sandbox has this path. */
#define INIT_PATH "/dev/rewarm-init"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* system.c: thin wrappers of the C library. A function that fails with false or -1 sets errno. */

_Noreturn void die(const char *action);
void *check_allocation(void *memory);
#define NEW(type) ((type *)check_allocation(calloc(1, sizeof(type))))
char *format(const char *pattern, ...) __attribute__((format(printf, 1, 2)));
void close_fd(int *fd);
void hide_inherited_descriptors(void);
bool should_retry(void);
bool write_all(int fd, const void *data, size_t size);
void fill_random(void *data, size_t size);
void set_title(char **argv, const char *title);
FILE *open_regular(const char *path);
bool is_dot_entry(const char *name);
int compare_names(const void *left, const void *right);
int to_exit_code(int status);
char *temporary_name(void);
bool is_temporary_name(const char *name);
int create_temporary(int directory, char **name);

/* loop.c: waiting. On each turn, every step says again what it waits for. */

void watch(int fd, short events);
void wake_in(int64_t milliseconds);
void wait_for_events(void);
bool is_ready(int fd);
int64_t running_time(void);
bool is_due(int64_t deadline);

/* wire.c: byte queues, and the fields of a payload. */

struct buffer {
    char *data;
    size_t start, end, capacity;
};
struct reader {
    char *next, *end;
    bool is_malformed;
};

size_t buffer_size(const struct buffer *buffer);
char *buffer_reserve(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);
ssize_t buffer_read(struct buffer *buffer, int fd, size_t size);
ssize_t buffer_write(struct buffer *buffer, int fd);
void put_bytes(struct buffer *buffer, const void *data, size_t size);
void put_number(struct buffer *buffer, int64_t number);
void put_string(struct buffer *buffer, const char *string);
int64_t take_number(struct reader *reader);
char *take_string(struct reader *reader);
char **take_list(struct reader *reader);

/* ring.c: the newest output of a process. Offsets count every byte that it has ever written. */

struct ring {
    char *data;
    uint8_t *is_stderr; /* One bit for each byte of data. */
    int64_t capacity, start, end;
};

void ring_grow(struct ring *ring, int64_t limit);
ssize_t ring_read(struct ring *ring, int fd, bool is_stderr, int64_t size);
int64_t ring_peek(const struct ring *ring, int64_t offset, int64_t size, bool *is_stderr);
void ring_free(struct ring *ring);

/* users.c: looking up a user and its groups. */

enum { MAX_GROUPS = 256 };
struct user {
    uid_t uid;
    gid_t gid, groups[MAX_GROUPS];
    size_t group_count;
    char home[PATH_MAX];
};

bool find_user(const char *spec, struct user *user);

/* paths.c: following a path safely as root. */

enum { FOLLOW_LAST = 1, TO_READ = 2, TO_CHANGE = 4 };
struct location {
    int directory;
    char name[NAME_MAX + 1];
    bool exists;
    struct stat status; /* Only if it exists. */
};

char *resolve_path(const char *path);
bool locate(const char *path, int flags, const struct user *creator, struct location *location);
bool locate_existing(const char *path, int flags, struct location *location);
int open_location(const struct location *location, int flags);
bool ends_with_slash(const char *path);
void strip_slashes(char *path);

/* machine.c: what an image or a runtime may lack. */

void prepare_machine(void);
void make_volume(const char *path);
void make_link(const char *path, const char *target);
void remake_fifo(const char *path);
void link_terminal(void);

/* identity.c: the sandbox's id, and the defaults of its processes. */

extern struct sandbox {
    const char *user, *working_dir;
    bool keeps_home;  /* Whether HOME in the environment was set on purpose. */
    bool keeps_hosts, keeps_hostname; /* Whether these files in /etc must be left alone. */
} sandbox;

bool set_sandbox_id(const char *id);

/* descendants.c: finding and signalling all that a process has started. */

enum { STATUS_BYTES = 1024 };

const char *find_status_field(const char *path, const char *field, char text[STATUS_BYTES]);
long read_status(pid_t pid, const char *field);
void mark_descendants(int64_t serial);
int signal_descendants(int64_t serial, pid_t session, int signal);

/* quiesce.c: stopping every process for an export. */

void stop_processes(void);
void continue_processes(void);

/* changes*.c: the files that a sandbox has changed, for a reboot. One release's export meets a
 * later one's import, so a record never changes, and numbers are never reused. */

#define ACCESS_ACL "system.posix_acl_access"
#define DEFAULT_ACL "system.posix_acl_default"

enum change_type {
    CHANGE_END = 1,
    CHANGE_DIRECTORY, /* The data names the entries to keep. All others are removed. */
    CHANGE_FILE,      /* The number is its size. */
    CHANGE_DATA,      /* Part of the last file. The number is its offset. */
    CHANGE_SYMLINK,   /* The data is its target. */
    CHANGE_HARD_LINK, /* The data is the file's first path. */
    CHANGE_FIFO,
    CHANGE_ATTRIBUTES, /* The data is a struct attributes. */
    CHANGE_XATTR,      /* The data is its name, a NUL and its value. */
};
/* The header of a record. A path and data follow it. */
struct change {
    int64_t type, number;
    uint32_t path_size, data_size;
};
struct attributes {
    int64_t mode, uid, gid;
    struct timespec times[2];
};

void put_change(struct change change, const char *path, const void *data);
void take_change(struct change *change, char path[PATH_MAX], struct buffer *data);
const char *read_mounts(void);
bool is_mount_point(const char *path);
bool is_foreign(const char *path);
const char *next_child(DIR *directory, char path[PATH_MAX], size_t length);
int export_changes(void);
int import_changes(void);

/* spawn.c */

struct command {
    char **arguments, **environment;
    const char *working_dir, *user; /* Empty for the sandbox's defaults. */
    int64_t serial;                 /* Zero for the main command. */
    bool has_tty;
};
struct failure {
    enum cause cause;
    int error;
};

void raise_descriptor_limit(void);
bool has_spare_descriptors(void);
pid_t spawn(const struct command *command, const int stdio[3], int *status_fd);

/* streams.c: the pipes or the terminal of a process. */

struct streams {
    int input, output[2];
    int terminal; /* The process's end, held open so that the terminal does not hang up early. */
    char last_input;       /* The last byte that was written to the input, or zero. */
    bool owes_end_of_file; /* Whether a terminal is yet to get its second end-of-file character. */
};

bool open_pipes(struct streams *streams, int stdio[3]);
bool open_terminal(struct streams *streams, int stdio[3], int rows, int columns);
bool resize_terminal(const struct streams *streams, pid_t session, int rows, int columns);
bool queue_end_of_file(struct streams *streams, struct buffer *input);
void send_owed_end_of_file(struct streams *streams, bool waits_for_reader);
void release_streams(struct streams *streams, int64_t serial);
void step_drains(void);

/* connection.c: the worker's connection, and its calls. */

struct call;
struct handler {
    void (*open)(struct call *call, struct reader *request);
    void (*step)(struct call *call);  /* Does a little work, if open did not end the call. */
    void (*close)(struct call *call); /* Releases the state, however the call ended. Optional. */
    bool needs_descriptors;
};
struct call {
    struct call *next;
    uint64_t id;
    const struct handler *handler;
    void *state; /* Freed with the call. */
    struct buffer input;
    int64_t input_window, output_window;
    bool has_all_input, is_over;
    struct process *process;
    int64_t offset;
};

extern struct call *calls;
void start_connection(int input, int output);
void end_connection(void);
void receive_frames(void);
void step_calls(void);
void send_frames(void);
struct buffer *begin_frame(struct call *call, enum frame_type type);
void end_frame(void);
int64_t output_allowance(const struct call *call);
void send_data(struct call *call, bool is_stderr, const char *data, size_t size);
void grant_input(struct call *call, int64_t size);
void finish_call(struct call *call);
void fail_call(struct call *call, enum cause cause, int error);

/* process.c: the table of processes that the worker started. */

struct process {
    struct process *next;
    char *id, *request_id, *command_line;
    int64_t serial;
    pid_t pid;
    bool is_exec, has_tty, timed_out;
    struct timespec start_time;
    int64_t deadline;       /* In running_time(), or zero. */
    int status_fd;          /* Open until the program has started or failed to. */
    struct failure failure; /* Why it failed to. */
    int exit_code;          /* Negative until it has been reaped. */
    int kill_rounds;        /* Positive while descendants may remain to be killed. */
    int64_t next_kill;
    struct streams streams;
    int64_t final_bytes[2]; /* How much more of each stream may count as its output. */
    struct output_wait {
        int64_t deadline; /* In running_time(). It is postponed while a reader is behind. */
        int64_t last_step;
        bool is_over;
    } linger; /* The wait, after the exit, for the output of helpers such as tee. */
    struct ring output;
    int64_t hold_time; /* In running_time(). Until then, no output is replaced before an attach. */
    bool is_reader_behind;
    bool has_ended; /* It has exited, and all its output is in the ring. */
    struct tally {
        int64_t count, output_bytes;
    } ended_before; /* The totals of its kind when it ended. */
};

extern struct process *processes;
struct process *start_process(struct command *command, int rows, int columns,
                              struct failure *failure);
void record_exit(pid_t pid, int exit_code);
bool is_displaced(const struct process *process);
void kill_process(struct process *process);
void hang_up_terminals(void);
void step_processes(void);

/* The handlers of calls: identity.c, process_calls.c, file_*.c, proc_cache.c, tunnel.c, main.c. */

extern const struct handler set_identity_handler, exec_handler, start_process_handler,
    attach_process_handler, write_process_handler, resize_process_handler, signal_process_handler,
    list_processes_handler, write_file_handler, read_file_handler, list_files_handler,
    stat_file_handler, make_directory_handler, move_file_handler, remove_file_handler,
    evict_proc_cache_handler, start_command_handler, connect_handler;

bool is_reading_output(const struct call *call);
void put_file(struct buffer *frame, const struct stat *status, int directory, const char *path);
void finish_with_file(struct call *call, const struct location *location);
void expire_listings(void);

/* bridge.c: how the worker's connection reaches init. */

void end_bridge(void);
void listen_for_bridges(void);
void accept_bridge(void);
int run_bridge(char **argv);
int try_reach_init(pid_t init, bool lends_stdio);

/* watcher.c: printing a directory's changes. */

int run_watcher(const char *directory, bool recursive, unsigned idle_seconds);

/* main.c */

bool is_command_waiting(void);

/* shim.c: the process on the host that runs a sandbox's runtime. */

int run_shim(char **command);

/* vm_boot.c and vm_supervisor.c: PID 1 of a microVM, which runs init. */

#define VM_CGROUP "/cgroup/sandbox"
#define VM_RESOLVERS "/resolv.conf"

void write_text(const char *path, const char *text);
void boot_machine(void);
pid_t start_init(int output, int errors);
_Noreturn void supervise(void);
