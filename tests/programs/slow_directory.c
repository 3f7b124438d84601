/* Preloaded, it makes the name service as slow as a distant directory server. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <grp.h>
#include <string.h>
#include <unistd.h>

int getgrgid_r(gid_t gid, struct group *entry, char *buffer, size_t size, struct group **found) {
    __typeof__(getgrgid_r) *next = dlsym(RTLD_NEXT, "getgrgid_r");
    usleep(50 * 1000);
    return next(gid, entry, buffer, size, found);
}

int getgrouplist(const char *user, gid_t gid, gid_t *groups, int *count) {
    __typeof__(getgrouplist) *next = dlsym(RTLD_NEXT, "getgrouplist");
    int result = next(user, gid, groups, count);
    if (result >= 0 && !strcmp(user, "joiner")) usleep(2500 * 1000);
    return result;
}
