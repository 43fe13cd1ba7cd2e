// Preloaded into a node. While the file `full` or `broken` exists in its working directory, writes or syncs fail
// for every file whose path has "/faulty/" in it. While `stuck` exists, its syncs do not return.
#define _GNU_SOURCE
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool fails(int fd, const char *sign, int error) {
    char link[64];
    char path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    bool failing = access(sign, F_OK) == 0 && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/faulty/");
    errno = failing ? error : 0;
    return failing;
}

ssize_t write(int fd, const void *bytes, size_t count) {
    return fails(fd, "full", ENOSPC) ? -1 : syscall(SYS_write, fd, bytes, count);
}

// As on a real disk, the write that fills it stores some of its bytes.
ssize_t pwrite(int fd, const void *bytes, size_t count, off_t offset) {
    bool is_full = fails(fd, "full", ENOSPC);
    return is_full && count < 2 ? -1 : syscall(SYS_pwrite64, fd, bytes, is_full ? count / 2 : count, offset);
}

static int sync_with(long call, int fd) {
    while (fails(fd, "stuck", 0)) {
        usleep(10000);
    }
    return fails(fd, "broken", EIO) ? -1 : syscall(call, fd);
}

int fsync(int fd) { return sync_with(SYS_fsync, fd); }

int fdatasync(int fd) { return sync_with(SYS_fdatasync, fd); }
