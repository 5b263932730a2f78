/* Booting a microVM: from the initramfs to init, which runs as it would in a container.
 *
 * rewarm_worker/drivers/qemu/initramfs.py writes the files that this reads. */
#include "init.h"

#include <arpa/inet.h>
#include <linux/capability.h>
#include <net/if.h>
#include <net/route.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/sysmacros.h>

/* The sandbox runs out of memory this much sooner than the guest, so that the end is reported. */
enum { RESERVED_BYTES = 6 << 20, MAX_OPEN_FILES = 65536 };

/* As under gVisor: Docker's defaults, without those for raw sockets and device nodes. */
static const uint64_t capabilities =
    1 << CAP_AUDIT_WRITE | 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER |
    1 << CAP_FSETID | 1 << CAP_KILL | 1 << CAP_NET_BIND_SERVICE | 1u << CAP_SETFCAP |
    1 << CAP_SETGID | 1 << CAP_SETPCAP | 1 << CAP_SETUID | 1 << CAP_SYS_CHROOT | 1 << CAP_SYS_ADMIN;

static struct {
    int64_t max_processes, shm_bytes;
    char *address, *gateway; /* Empty without a network. */
    char *working_dir, **arguments, **environment;
} config;

void write_text(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0644);
    if (fd < 0 || !write_all(fd, text, strlen(text)))
        die(format("write %s", path));
    close(fd);
}

static void mount_new(const char *source, const char *target, const char *type, int flags,
                      const char *options) {
    make_volume(target);
    if (mount(source, target, type, flags, options) < 0)
        die(format("mount %s", target));
}

static void bind_file(int fd, const char *target) {
    unlink(target); /* An image often has a dangling link here. */
    write_text(target, "");
    if (mount(format("/proc/self/fd/%d", fd), target, NULL, MS_BIND, NULL) < 0 ||
        mount(NULL, target, NULL, MS_BIND | MS_REMOUNT | MS_RDONLY, NULL) < 0)
        die(format("mount %s", target));
}

static void read_config(void) {
    static struct buffer content;
    int fd = open("/config", O_RDONLY);
    while (buffer_read(&content, fd, 64 << 10) > 0)
        continue;
    struct reader reader = {content.data, content.data + content.end, false};
    config.max_processes = take_number(&reader);
    config.shm_bytes = take_number(&reader);
    config.address = take_string(&reader);
    config.gateway = take_string(&reader);
    config.working_dir = take_string(&reader);
    config.arguments = take_list(&reader);
    config.environment = take_list(&reader);
    if (reader.is_malformed || unlink("/config") < 0)
        die("read its config");
    close(fd);
}

static void load_modules(void) {
    for (int number = 0;; number++) {
        char *path = format("/module-%d", number);
        int fd = open(path, O_RDONLY);
        if (fd < 0)
            return;
        if (syscall(SYS_finit_module, fd, "", 0) < 0)
            die(format("load %s", path));
        close(fd);
        unlink(path);
    }
}

static struct sockaddr to_address(const char *text) {
    struct sockaddr address;
    memcpy(&address, &(struct sockaddr_in){AF_INET, .sin_addr = {inet_addr(text)}}, sizeof address);
    return address;
}

static void set_up_network(void) {
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    struct ifreq up = {.ifr_name = "eth0", .ifr_flags = IFF_UP};
    struct ifreq address = {.ifr_name = "eth0", .ifr_addr = to_address(config.address)};
    struct ifreq mask = {.ifr_name = "eth0", .ifr_netmask = to_address("255.255.255.252")};
    struct rtentry route = {.rt_dst = to_address("0.0.0.0"),
                            .rt_gateway = to_address(config.gateway),
                            .rt_flags = RTF_UP | RTF_GATEWAY};
    if (ioctl(fd, SIOCSIFFLAGS, &loopback) < 0)
        die("set up loopback");
    if (*config.address &&
        (ioctl(fd, SIOCSIFADDR, &address) < 0 || ioctl(fd, SIOCSIFNETMASK, &mask) < 0 ||
         ioctl(fd, SIOCSIFFLAGS, &up) < 0 || ioctl(fd, SIOCADDRT, &route) < 0))
        die("set up the network");
    close(fd);
}

/* The overlay is in memory, so writes count against the limit and never touch the disk. */
static void mount_root(void) {
    mount_new("/dev/vda", "/image", "ext4", MS_RDONLY, NULL);
    mount_new("tmpfs", "/changes", "tmpfs", 0, "size=100%,nr_inodes=0");
    make_volume("/changes/upper");
    make_volume("/changes/work");
    mount_new("overlay", "/sandbox", "overlay", MS_NODEV,
              "lowerdir=/image,upperdir=/changes/upper,workdir=/changes/work,"
              "redirect_dir=on,index=on"); /* These keep renames and hard links working. */
    rmdir("/sandbox/lost+found");
}

static void limit_sandbox(void) {
    struct sysinfo memory;
    sysinfo(&memory);
    write_text("/cgroup/cgroup.subtree_control", "+memory +pids");
    make_volume(VM_CGROUP);
    write_text(VM_CGROUP "/pids.max", format("%lld", (long long)config.max_processes));
    write_text(VM_CGROUP "/memory.max", format("%lu", memory.freeram - RESERVED_BYTES));
    write_text(VM_CGROUP "/memory.oom.group", "1");
}

void boot_machine(void) {
    umask(022);
    mount_new("devtmpfs", "/dev", "devtmpfs", 0, NULL);
    mount_new("proc", "/proc", "proc", 0, NULL);
    mount_new("cgroup2", "/cgroup", "cgroup2", 0, "nsdelegate");
    read_config();
    load_modules();
    set_up_network();
    mount_root();
    limit_sandbox();
}

static void make_devices(void) {
    static const struct {
        const char *path;
        int major, minor;
    } devices[] = {{"/dev/null", 1, 3},   {"/dev/zero", 1, 5},    {"/dev/full", 1, 7},
                   {"/dev/random", 1, 8}, {"/dev/urandom", 1, 9}, {"/dev/tty", 5, 0}};
    mount_new("tmpfs", "/dev", "tmpfs", MS_NOSUID, "mode=755");
    for (size_t i = 0; i < sizeof devices / sizeof *devices; i++)
        if (mknod(devices[i].path, S_IFCHR, makedev(devices[i].major, devices[i].minor)) < 0 ||
            chmod(devices[i].path, 0666) < 0)
            die("create a device");
    mount_new("devpts", "/dev/pts", "devpts", 0, "ptmxmode=666,mode=620");
    mount_new("shm", "/dev/shm", "tmpfs", MS_NODEV,
              format("mode=1777,size=%lld", (long long)config.shm_bytes));
    make_link("/dev/ptmx", "pts/ptmx");
    make_link("/dev/fd", "/proc/self/fd");
    make_link("/dev/stdin", "fd/0");
    make_link("/dev/stdout", "fd/1");
    make_link("/dev/stderr", "fd/2");
}

static _Noreturn void become_init(int output, int errors) {
    write_text(VM_CGROUP "/cgroup.procs", "0");
    if (unshare(CLONE_NEWNS | CLONE_NEWCGROUP) < 0)
        die("create namespaces");
    int program = open("/init", O_PATH | O_CLOEXEC);
    int resolvers = open(VM_RESOLVERS, O_PATH | O_CLOEXEC);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output, STDOUT_FILENO);
    dup2(errors, STDERR_FILENO);
    /* After a mere chroot, Linux would refuse the sandbox's own user namespaces. */
    if (chdir("/sandbox") < 0 || mount(".", "/", NULL, MS_MOVE, NULL) < 0 || chroot(".") < 0)
        die("enter the root");
    mount_new("proc", "/proc", "proc", 0, NULL);
    mount_new("sysfs", "/sys", "sysfs", MS_RDONLY, NULL);
    mount_new("tmpfs", "/run/rewarm", "tmpfs", MS_NODEV, "mode=755");
    make_devices();
    bind_file(program, INIT_PATH);
    make_volume("/etc");
    if (*config.address)
        bind_file(resolvers, "/etc/resolv.conf");
    make_volume(config.working_dir);
    if (chdir(config.working_dir) < 0)
        die("enter the working directory");
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){MAX_OPEN_FILES, MAX_OPEN_FILES});
    for (int number = 0; number < 64; number++)
        if (!(capabilities >> number & 1))
            prctl(PR_CAPBSET_DROP, number);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    execve(INIT_PATH, config.arguments, config.environment);
    die("start");
}

/* Start init as PID 1 of a namespace of its own, and return its process id. */
pid_t start_init(int output, int errors) {
    pid_t pid = unshare(CLONE_NEWPID) < 0 ? -1 : fork();
    if (pid < 0)
        die("start a process");
    if (pid == 0)
        become_init(output, errors);
    return pid;
}
