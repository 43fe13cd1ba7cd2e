// Preloaded into a process, this gives it a pod's view of the network, all on loopback. A name resolves to the address in
// the file of that name under $POD_NAMES, and to nothing if there is none. Listening on every interface means listening
// on $POD_IP.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    char path[4096];
    char address[64] = {0};
    snprintf(path, sizeof path, "%s/%s", getenv("POD_NAMES"), name);
    FILE *file = fopen(path, "r");
    if (file == NULL) {
        return EAI_NONAME;
    }
    char *known = fgets(address, sizeof address, file);
    fclose(file);
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    return known == NULL ? EAI_NONAME : real(address, service, hints, found);
}

int bind(int fd, __CONST_SOCKADDR_ARG wanted, socklen_t length) {
    struct sockaddr_storage address;
    memcpy(&address, wanted.__sockaddr__, length);
    struct sockaddr_in *inet = (struct sockaddr_in *)&address;
    if (address.ss_family == AF_INET && inet->sin_addr.s_addr == INADDR_ANY) {
        inet_pton(AF_INET, getenv("POD_IP"), &inet->sin_addr);
    }
    return syscall(SYS_bind, fd, &address, length);
}
