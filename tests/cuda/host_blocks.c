/* Runs a CUDA kernel that was compiled for the host. A block's threads are coroutines, which switch at barriers. */
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 256, STACK_BYTES = 1 << 17, SHARED_BYTES = 1 << 16, POISON = 0xFF };
enum { FINE, BARRIER_MISSED, SHARED_OVERRUN };

_Alignas(16) unsigned char shared_memory[SHARED_BYTES];
static char stacks[MOST_THREADS][STACK_BYTES];
static ucontext_t scheduler, contexts[MOST_THREADS];
static int thread, block, threads, blocks, shared_bytes, finished, votes, verdict;
static void (*kernel)(double, ...);
static const int64_t *words;
static double real;

int host_tid_x(void) { return thread; }
int host_ctaid_x(void) { return block; }
int host_ntid_x(void) { return threads; }
int host_nctaid_x(void) { return blocks; }
int host_other_axis(void) { return 0; }
int host_dynamic_shared(void) { return shared_bytes; }
void host_barrier0(void) { swapcontext(&contexts[thread], &scheduler); }

int host_barrier0_or(int vote)
{
    votes |= vote != 0;
    host_barrier0();
    return verdict;
}

/* Integers and reals travel in separate registers, so one call suits every kernel that has at most one real. */
#define FOUR(i) words[i], words[i + 1], words[i + 2], words[i + 3]
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
static void run_thread(void)
{
    kernel(real, SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48), SIXTEEN(64));
    finished++;
}

static int run_block(void)
{
    memset(shared_memory, POISON, SHARED_BYTES);
    for (int i = 0; i < threads; i++) {
        getcontext(&contexts[i]);
        contexts[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = STACK_BYTES};
        contexts[i].uc_link = &scheduler;
        makecontext(&contexts[i], run_thread, 0);
    }
    finished = 0;
    for (int round = 0; !finished; round++) {
        votes = 0;
        for (int i = 0; i < threads; i++) {
            thread = round % 3 ? i : threads - 1 - i; /* a GPU promises no order */
            swapcontext(&scheduler, &contexts[thread]);
        }
        verdict = votes;
    }
    for (int i = shared_bytes; i < SHARED_BYTES; i++)
        if (shared_memory[i] != POISON) return SHARED_OVERRUN;
    return finished == threads ? FINE : BARRIER_MISSED;
}

int run_grid(void (*function)(double, ...), const int64_t *integers, double number, int grid, int size, int shared)
{
    int fault = FINE;
    kernel = function, words = integers, real = number, blocks = grid, threads = size, shared_bytes = shared;
    for (block = blocks - 1; block >= 0 && !fault; block--) fault = run_block();
    return fault;
}
