/* Preloaded, it moves a process's wall clock and leaves its monotonic ones alone.
 *
 * Each file in $WALL_CLOCKS holds an offset in seconds. A process adds those named "all", after its
 * pid, and after its settings file or, without one, its working directory.
 * libfaketime would do, but for Redis: it recurses in jemalloc.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static long offset_in(const char *folder, const char *name) {
    char path[4096], text[32] = "";
    snprintf(path, sizeof path, "%s/%s", folder, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    long length = read(file, text, sizeof text - 1);
    close(file);
    return length > 0 ? atol(text) : 0;
}

static long offset(void) {
    const char *folder = getenv("WALL_CLOCKS"), *settings = getenv("ROTA_CONFIG");
    if (!folder) return 0;
    int before = errno;
    char pid[16], here[1024];
    snprintf(pid, sizeof pid, "%d", getpid());
    const char *path = settings ? settings : getcwd(here, sizeof here);
    long sum = offset_in(folder, "all") + offset_in(folder, pid);
    if (path) sum += offset_in(folder, basename(path));
    errno = before;
    return sum;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) now->tv_sec += offset();
    return failed;
}

int gettimeofday(struct timeval *now, void *zone) {
    int failed = syscall(SYS_gettimeofday, now, zone);
    if (!failed) now->tv_sec += offset();
    return failed;
}

time_t time(time_t *into) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return into ? (*into = now.tv_sec) : now.tv_sec;
}
