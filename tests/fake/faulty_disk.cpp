// This library is preloaded to make the file system under $DISK_ROOT misbehave, for Python and SQLite alike.
//
// DISK_FAULT is `fail`, `full` or `kill`, and strikes at step number DISK_STEP. A step is a write, a truncation, a sync,
// a rename or a removal. `fail` fails that step alone, `full` fails it and every later write, and `kill` does half of it
// and kills the process. The file $DISK_STRUCK is then created.
//
// DISK_LACKS may hold the words `locks` (flock and fcntl locks), `mmap` (shared mappings) and `writes` (it is read-only).
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

std::atomic<long> steps;

bool setting_has(const char* variable, const char* word) {
    const char* value = getenv(variable);
    return value && strstr(value, word);
}

bool is_under_root(const char* absolute) {
    const char* root = getenv("DISK_ROOT");
    return root && strncmp(absolute, root, strlen(root)) == 0;
}

bool is_ours(int descriptor) {
    char link[32], path[PATH_MAX] = {};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return getenv("DISK_ROOT") && readlink(link, path, sizeof path - 1) > 0 && is_under_root(path);
}

// The file may not exist yet, so this goes by its folder.
bool is_ours(const char* path) {
    char folder[PATH_MAX], resolved[PATH_MAX];
    const char* slash = strrchr(path, '/');
    snprintf(folder, sizeof folder, "%.*s.", slash ? int(slash - path + 1) : 0, path);
    return getenv("DISK_ROOT") && realpath(folder, resolved) && is_under_root(resolved);
}

int failure(int code) {
    errno = code;
    return -1;
}

// Counts a step, and returns the error that it must fail with, or 0. `half` runs before a kill.
template <class File, class Half>
int step(File file, bool takes_space, Half half) {
    const char* chosen = getenv("DISK_STEP");
    if (!chosen || !is_ours(file)) return 0;
    const long past = ++steps - atol(chosen);
    if (past > 0 && takes_space && setting_has("DISK_FAULT", "full")) return ENOSPC;
    if (past != 0) return 0;
    close(creat(getenv("DISK_STRUCK"), 0644));
    if (setting_has("DISK_FAULT", "kill")) {
        half();
        raise(SIGKILL);
    }
    return setting_has("DISK_FAULT", "full") ? ENOSPC : EIO;
}

template <class File>
int step(File file) {
    return step(file, false, [] {});
}

template <class File>
bool lacks(const char* what, File file) {
    return setting_has("DISK_LACKS", what) && is_ours(file);
}

}  // namespace

extern "C" {

ssize_t write(int file, const void* data, size_t size) {
    const int error = step(file, true, [&] { REAL(write)(file, data, size / 2); });
    return error ? failure(error) : REAL(write)(file, data, size);
}

// A signal does not tear a write within one page, which the call recorder relies on.
ssize_t pwrite64(int file, const void* data, size_t size, off64_t offset) {
    const int error = step(file, true, [&] { REAL(pwrite64)(file, data, size < 4096 ? 0 : size / 2, offset); });
    return error ? failure(error) : REAL(pwrite64)(file, data, size, offset);
}

int ftruncate64(int file, off64_t size) {
    const int error = step(file);
    return error ? failure(error) : REAL(ftruncate64)(file, size);
}

// No test cuts the power, so a sync that succeeds need not wait for the disk.
int fsync(int file) {
    const int error = step(file);
    return error ? failure(error) : 0;
}

int fdatasync(int file) { return fsync(file); }

int rename(const char* from, const char* to) {
    const int error = step(to);
    return error ? failure(error) : REAL(rename)(from, to);
}

int unlink(const char* path) {
    if (access(path, F_OK) != 0) return REAL(unlink)(path);
    const int error = lacks("writes", path) ? EROFS : step(path);
    return error ? failure(error) : REAL(unlink)(path);
}

int mkdir(const char* path, mode_t mode) {
    return lacks("writes", path) && access(path, F_OK) != 0 ? failure(EROFS) : REAL(mkdir)(path, mode);
}

int open64(const char* path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    char inside[PATH_MAX];
    snprintf(inside, sizeof inside, (flags & O_TMPFILE) == O_TMPFILE ? "%s/" : "%s", path);
    if ((flags & (O_WRONLY | O_RDWR | O_CREAT)) && lacks("writes", static_cast<const char*>(inside))) return failure(EROFS);
    return REAL(open64)(path, flags, mode);
}

int flock(int file, int operation) { return lacks("locks", file) ? failure(ENOSYS) : REAL(flock)(file, operation); }

int fcntl64(int file, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void* argument = va_arg(rest, void*);
    va_end(rest);
    const bool is_lock = command == F_GETLK || command == F_SETLK || command == F_SETLKW;
    return is_lock && lacks("locks", file) ? failure(ENOSYS) : REAL(fcntl64)(file, command, argument);
}

void* mmap64(void* address, size_t size, int protection, int flags, int file, off64_t offset) {
    if (!(flags & MAP_SHARED) || !lacks("mmap", file)) return REAL(mmap64)(address, size, protection, flags, file, offset);
    errno = ENODEV;
    return MAP_FAILED;
}
}
