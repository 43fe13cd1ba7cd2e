// Preloaded into the workload. In place of each sync, it prints the file descriptor and waits for a byte of input.
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

int fsync(int fd) {
    char byte;
    pthread_mutex_lock(&turn);
    int failed = dprintf(STDOUT_FILENO, "\nsync %d\n", fd) < 0 || read(STDIN_FILENO, &byte, 1) != 1;
    pthread_mutex_unlock(&turn);
    return failed ? -1 : 0;
}

int fdatasync(int fd) { return fsync(fd); }
