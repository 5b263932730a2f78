/* Finding all the descendants of a process, including those that have left its session and tree.
 *
 * A sandbox has no cgroups of its own, and older gVisor has no subreapers. So each process that the
 * worker starts gets a unique, huge RLIMIT_RSS. No kernel enforces that limit, and every descendant
 * inherits it through fork, setsid, setuid and exec. */
#include "init.h"

#include <sys/resource.h>

#define MARK(serial) (((rlim_t)1 << 62) + (serial))

void mark_descendants(int64_t serial) {
    setrlimit(RLIMIT_RSS, &(struct rlimit){MARK(serial), MARK(serial)});
}

static bool read_ids(pid_t pid, uid_t *uid, gid_t *gid) {
    char path[32], text[1024] = "";
    snprintf(path, sizeof path, "/proc/%d/status", pid);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    bool is_read = fd >= 0 && read(fd, text, sizeof text - 1) > 0;
    close_fd(&fd);
    const char *uids = strstr(text, "\nUid:"), *gids = strstr(text, "\nGid:");
    return is_read && uids && gids && sscanf(uids, " Uid: %u", uid) == 1 &&
           sscanf(gids, " Gid: %u", gid) == 1;
}

static bool has_mark(pid_t pid, int64_t serial) {
    struct rlimit limit = {0};
    uid_t uid;
    gid_t gid;
    /* Without CAP_SYS_RESOURCE, only a caller with the same real ids may read a limit. */
    if (prlimit(pid, RLIMIT_RSS, NULL, &limit) < 0 && errno == EPERM && read_ids(pid, &uid, &gid)) {
        gid_t own_gid = getgid();
        if (setresgid(gid, -1, -1) == 0 && setresuid(uid, -1, -1) == 0)
            prlimit(pid, RLIMIT_RSS, NULL, &limit);
        if (setresuid(0, -1, -1) < 0 || setresgid(own_gid, -1, -1) < 0)
            die("restore its user");
    }
    return limit.rlim_max == MARK(serial);
}

/* Signal the processes that have a serial's mark or are in a session, and return their number.
 * Either may be zero, to match nothing. */
int signal_descendants(int64_t serial, pid_t session, int signal) {
    DIR *proc = opendir("/proc");
    if (!proc)
        return 0;
    int count = 0;
    for (struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        if (pid > 1 && ((session && getsid(pid) == session) || (serial && has_mark(pid, serial))))
            count += kill(pid, signal) == 0;
    }
    closedir(proc);
    return count;
}
