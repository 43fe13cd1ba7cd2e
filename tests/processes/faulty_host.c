// Preloaded into a node. While the file `ahead` exists in its working directory, its wall clock reads a year ahead.
// The name `node.test` resolves to the address in the file `dns`, and to nothing while there is no such file.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME && access("ahead", F_OK) == 0) {
        now->tv_sec += 365 * 86400;
    }
    return result;
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    char address[64] = {0};
    if (name != NULL && strcmp(name, "node.test") == 0) {
        FILE *file = fopen("dns", "r");
        if (file == NULL) {
            return EAI_NONAME;
        }
        name = fgets(address, sizeof address, file);
        fclose(file);
        if (name == NULL) {
            return EAI_NONAME;
        }
    }
    return real(name, service, hints, found);
}
