// `slow_fsync PROGRAM ARGUMENT...` becomes the program, with each of its fsyncs 2 ms slower.
//
// A preloaded library would miss a Go program, which makes its own system calls. So the kernel holds each fsync and
// fdatasync until a second process lets it go on. Other system calls are not delayed.
#define _GNU_SOURCE
#include <err.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DELAY_MICROSECONDS = 2000, FSYNCS_AT_ONCE = 8 };

static int held_calls;

static void *release_calls(void *unused) {
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(held_calls, SECCOMP_IOCTL_NOTIF_RECV, &call) == 0) {
            usleep(DELAY_MICROSECONDS);
            struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
            ioctl(held_calls, SECCOMP_IOCTL_NOTIF_SEND, &reply);
        }
    }
    return unused;
}

int main(int count, char **words) {
    if (count < 2) errx(2, "usage: slow_fsync PROGRAM ARGUMENT...");
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fsync, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fdatasync, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
    };
    struct sock_fprog filter = {.len = sizeof steps / sizeof *steps, .filter = steps};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    held_calls = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &filter);
    if (held_calls < 0) err(1, "cannot filter system calls");

    pid_t child = fork();
    if (child < 0) err(1, "cannot fork");
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pthread_t thread;
        for (int started = 1; started < FSYNCS_AT_ONCE; started++) pthread_create(&thread, NULL, release_calls, NULL);
        release_calls(NULL);
    }
    execvp(words[1], words + 1);
    err(1, "cannot run %s", words[1]);
}
