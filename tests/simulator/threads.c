/* Runs a CUDA kernel that was compiled for the host, and checks each of its accesses.
 *
 * Blocks run last to first. If threads exchange values they are fibres, and each warp runs as far ahead of the others
 * as its barriers let it. A fault ends the launch with a message.
 */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

/* Other fibres run inside such a function, so its callers may assume nothing of what it leaves unchanged. */
#ifdef __clang__
#define OPAQUE __attribute__((noinline, optnone))
#else
#define OPAQUE __attribute__((noipa))
#endif

enum { MOST_THREADS = 1024, WARP = 32, MOST_RANGES = 1 << 18, ANY_DEVICE = -1 };
enum State { RUNS, SHUFFLES, SYNCS_WARP, AT_BARRIER, DONE };

static struct Range { uint64_t start, end; int device; } ranges[MOST_RANGES];
static int range_count;

static struct Fibre { void *place[5]; enum State state; int made, value, apart; } fibres[MOST_THREADS];
static char stacks[MOST_THREADS][1 << 18];
static void *scheduler[5], *escape[5];
static void (*kernel)(void **);
static void **arguments;
static int thread, block, device;
static char message[256];

/* __builtin_longjmp makes no system call, as swapcontext does. It may not share a function with its setjmp. */
static void OPAQUE jump(void **place) { __builtin_longjmp(place, 1); }

static void OPAQUE fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    int length = vsnprintf(message, sizeof message, format, values);
    va_end(values);
    snprintf(message + length, sizeof message - length, ", in thread %d of block %d", thread, block);
    for (int i = 0; i < MOST_THREADS; i++) fibres[i].made = 0;
    jump(escape);
}

/* The number of ranges that start at or before the address. */
static int ranges_up_to(uint64_t address) {
    int low = 0, high = range_count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (ranges[middle].start <= address) low = middle + 1; else high = middle;
    }
    return low;
}

int admit(uint64_t start, uint64_t size, int owner) {
    if (range_count == MOST_RANGES) return 0;
    int at = ranges_up_to(start);
    memmove(ranges + at + 1, ranges + at, (range_count++ - at) * sizeof *ranges);
    ranges[at] = (struct Range){start, start + size, owner};
    return 1;
}

void expel(uint64_t start) {
    int at = ranges_up_to(start);
    if (at && ranges[at - 1].start == start) memmove(ranges + at - 1, ranges + at, (range_count-- - at) * sizeof *ranges);
}

/* The device that holds all of these bytes, ANY_DEVICE for pinned memory, -2 for none, or -3 for only their start. */
int owner_of(uint64_t address, uint64_t size) {
    int at = ranges_up_to(address);
    if (!at || address >= ranges[at - 1].end) return -2;
    return address + size <= ranges[at - 1].end ? ranges[at - 1].device : -3;
}

void sim_check(uint64_t address, int size, int alignment) {
    int owner = owner_of(address, size);
    if (owner < ANY_DEVICE) fail("%d bytes at %#lx are out of bounds or freed", size, address);
    if (owner != device && owner != ANY_DEVICE) fail("%#lx belongs to device %d", address, owner);
    if (address % alignment) fail("%#lx is misaligned for %d bytes", address, alignment);
}

void sim_check_lane(uint64_t address, int size, int active) {
    if (active) sim_check(address, size, size);
}

void sim_check_lanes(uint64_t address, int size, uint32_t mask) {
    for (; mask; mask >>= 1, address += size) sim_check_lane(address, size, mask & 1);
}

static void OPAQUE pause_at(enum State state) {
    fibres[thread].state = state;
    if (!__builtin_setjmp(fibres[thread].place)) jump(scheduler);
}

int sim_thread(void) { return thread; }
int sim_block(void) { return block; }
void sim_barrier(void) { pause_at(AT_BARRIER); }
void sim_sync_warp(int mask) { pause_at(SYNCS_WARP); }

int sim_shuffle(int mask, int value, int apart, int clamp) {
    if (mask != -1 || clamp != WARP - 1 || apart >= WARP) fail("only shuffles of a whole warp are simulated");
    fibres[thread].value = value, fibres[thread].apart = apart;
    pause_at(SHUFFLES);
    return fibres[thread].value;
}

static void live(void) {
    for (;;) kernel(arguments), pause_at(DONE);
}

static void OPAQUE resume(void) {
    static ucontext_t start;
    if (__builtin_setjmp(scheduler)) return;
    if (fibres[thread].made) jump(fibres[thread].place);
    fibres[thread].made = 1;
    getcontext(&start);
    start.uc_stack.ss_sp = stacks[thread], start.uc_stack.ss_size = sizeof stacks[thread];
    makecontext(&start, live, 0);
    setcontext(&start);
}

static enum State run_warp(int first) {
    for (struct Fibre *own = fibres + first;;) {
        for (thread = first + WARP - 1; thread >= first; thread--) resume();
        for (thread = first; thread < first + WARP; thread++)
            if (fibres[thread].state != own->state || (own->state == SHUFFLES && fibres[thread].apart != own->apart))
                fail("the threads of a warp wait at different places");
        if (own->state >= AT_BARRIER) return own->state;
        for (int lane = 0; own->state == SHUFFLES && lane < WARP; lane++)
            if (lane < (lane ^ own->apart)) {
                int value = own[lane].value;
                own[lane].value = own[lane ^ own->apart].value, own[lane ^ own->apart].value = value;
            }
    }
}

static void run_block(int threads) {
    if (threads % WARP) fail("%d threads are not whole warps", threads);
    for (int warps = threads / WARP, done = 0; !done;) {
        for (int turn = 0; turn < warps; turn++) done += run_warp((block + turn) % warps * WARP) == DONE;
        if (done % warps) fail("some warps ended while others wait at a barrier");
    }
}

const char *run(void (*function)(void **), void **given, int blocks, int threads, int as_fibres, int on) {
    kernel = function, arguments = given, device = on;
    if (__builtin_setjmp(escape)) return message;
    for (block = blocks - 1; block >= 0; block--)
        if (as_fibres) run_block(threads);
        else for (thread = threads - 1; thread >= 0; thread--) kernel(arguments);
    return 0;
}
