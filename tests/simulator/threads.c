/* Runs the threads of a launch, one at a time, and checks each of their accesses to memory.
 *
 * Blocks and threads run last to first, and each warp runs as far ahead of the others as its barriers let it. A fault
 * ends the launch with a message.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "instructions.c"

enum { MOST_THREADS = 1024, WARP = 32, MOST_SHARED = 48 << 10, MOST_RANGES = 1 << 18, ANY_DEVICE = -1 };
enum Space { GLOBAL, SHARED, PARAMETERS };
enum { THREAD_REGISTER, BLOCK_REGISTER };

/* As in kernels.py. `executed` counts the runs of each instruction, and a fault leaves its place in `at`. */
struct Launch {
    const struct Instruction *code;
    const uint64_t *registers;
    char *parameters;
    uint64_t *executed;
    int register_count, parameter_bytes, shared_bytes, blocks, threads, device, at;
};

static struct Range { uint64_t start, end; int device; } ranges[MOST_RANGES];
static int range_count;

static struct Thread { uint64_t *registers; int next; } threads[MOST_THREADS];
static struct Launch *launch;
static int thread, block;
static char shared[MOST_SHARED], message[256];
static jmp_buf escape;

static void fail(const char *format, ...) {
    va_list values;
    va_start(values, format);
    int length = vsnprintf(message, sizeof message, format, values);
    va_end(values);
    snprintf(message + length, sizeof message - length, ", in thread %d of block %d", thread, block);
    longjmp(escape, 1);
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

/* Where the bytes of an access lie in the host's memory. */
static char *checked(enum Space space, uint64_t address, int size) {
    if (address & (size - 1)) fail("%#lx is misaligned for %d bytes", address, size);
    if (space == GLOBAL) {
        int owner = owner_of(address, size);
        if (owner < ANY_DEVICE) fail("%d bytes at %#lx are out of bounds or freed", size, address);
        if (owner != launch->device && owner != ANY_DEVICE) fail("%#lx belongs to device %d", address, owner);
        return (char *)address;
    }
    uint64_t room = space == SHARED ? launch->shared_bytes : launch->parameter_bytes;
    if (address >= room || address + size > room) fail("%d bytes at %#lx are out of bounds", size, address);
    return (space == SHARED ? shared : launch->parameters) + address;
}

/* With a constant size, memcpy is one move and no call. */
static inline void copy(void *result, const void *source, int size) {
    if (size == 8) memcpy(result, source, 8);
    else if (size == 4) memcpy(result, source, 4);
    else if (size == 2) memcpy(result, source, 2);
    else memcpy(result, source, 1);
}

static void access_memory(const struct Instruction *in, uint64_t *registers) {
    int size = in->type.bits / 8;
    char *at = checked(in->space, registers[in->operands[0]] + registers[in->operands[1]], size * in->count);
    for (int part = 0; part < in->count; part++, at += size) {
        uint64_t *own = registers + in->operands[2 + part];
        if (in->operation == OP_store) copy(at, own, size);
        else copy(own, at, size), *own = as(in->type, *own);
    }
}

/* Runs the current thread until it ends or must wait for others, and returns the instruction at which it stopped. */
static const struct Instruction *advance(void) {
    uint64_t *registers = threads[thread].registers, *executed = launch->executed;
    const struct Instruction *code = launch->code;
    for (int next = threads[thread].next;;) {
        const struct Instruction *in = code + (launch->at = next++);
        if ((registers[in->guard] & 1) == in->negated) continue;
        executed[next - 1]++;
        if (in->operation <= LAST_COMPUTED) {
            registers[in->operands[0]] = compute(in, registers);
        } else if (in->operation == OP_branch) {
            next = in->operands[0];
        } else if (in->operation == OP_load || in->operation == OP_store) {
            access_memory(in, registers);
        } else if (in->operation == OP_unpack) {
            uint64_t whole = registers[in->operands[in->count]];
            for (int part = 0, bits = in->type.bits / in->count; part < in->count; part++)
                registers[in->operands[part]] = as((struct Type){bits, 0}, whole >> part * bits);
        } else {
            threads[thread].next = next;
            return in;
        }
    }
}

static uint32_t operand(const struct Instruction *in, int place) {
    return threads[thread].registers[in->operands[place]];
}

static void shuffle(const struct Instruction *in, int first) {
    uint32_t values[WARP];
    for (thread = first; thread < first + WARP; thread++) values[thread - first] = operand(in, 1);
    for (thread = first; thread < first + WARP; thread++) {
        if (operand(in, 2) >= WARP || operand(in, 3) != WARP - 1 || ~operand(in, 4))
            fail("only shuffles of a whole warp are simulated");
        threads[thread].registers[in->operands[0]] = values[(thread - first) ^ operand(in, 2)];
    }
}

/* Runs a warp until it ends or is at a barrier, and says whether it ended. */
static int run_warp(int first) {
    int last = (first + WARP < launch->threads ? first + WARP : launch->threads) - 1;
    for (;;) {
        thread = last;
        const struct Instruction *stop = advance();
        while (thread > first) {
            thread--;
            const struct Instruction *own = advance();
            if (own != stop && (own->operation != OP_exit || stop->operation != OP_exit))
                fail("the threads of a warp wait at different places");
        }
        if (stop->operation == OP_exit) return 1;
        if (last - first + 1 < WARP) fail("%d threads are not whole warps", launch->threads);
        if (stop->operation == OP_shuffle) shuffle(stop, first);
        else if (operand(stop, 0) != (stop->operation == OP_barrier ? 0 : ~0u))
            fail("only barrier 0 and the barrier of a whole warp are simulated");
        if (stop->operation == OP_barrier) return 0;
    }
}

static void run_block(void) {
    memset(shared, 0xA5, launch->shared_bytes);
    for (thread = 0; thread < launch->threads; thread++) {
        threads[thread].next = 0;
        threads[thread].registers[BLOCK_REGISTER] = block;
    }
    for (int warps = (launch->threads + WARP - 1) / WARP, done = 0; !done;) {
        for (int turn = 0; turn < warps; turn++) done += run_warp((block + turn) % warps * WARP);
        if (done % warps) fail("some warps ended while others wait at a barrier");
    }
}

/* Returns what went wrong, if anything did. */
const char *run(struct Launch *given) {
    static uint64_t *registers;
    static size_t room;
    size_t count = given->register_count;
    launch = given;
    if (launch->threads > MOST_THREADS || launch->shared_bytes > MOST_SHARED) return "the block is too large";
    if (room < count * launch->threads) {
        free(registers);
        registers = malloc(8 * count * launch->threads);
        room = registers ? count * launch->threads : 0;
        if (!registers) return "the host has no memory for the registers";
    }
    for (thread = 0; thread < launch->threads; thread++) {
        threads[thread].registers = memcpy(registers + thread * count, launch->registers, 8 * count);
        threads[thread].registers[THREAD_REGISTER] = thread;
    }
    if (setjmp(escape)) return message;
    for (block = launch->blocks - 1; block >= 0; block--) run_block();
    return 0;
}
