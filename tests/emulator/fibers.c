// Runs a kernel's threads as fibers. Each runs until it meets a barrier or a SIMD operation, so a
// thread that reads too early sees poison, or another value when the order of the threads is reversed.
#undef _FORTIFY_SOURCE  // it forbids jumps between stacks
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

enum { MAX_THREADS = 1024, SIMD = 32, STACK = 32768 + 320 };
enum Outcome { OK, DIVERGENT_SIMD, DIVERGENT_BARRIER, BAD_ACCESS };
enum State { AT_SIMD, AT_BARRIER, DONE };

// The compiler's built-in jumps are several times as fast as the C library's.
#if defined(__x86_64__)
typedef void *Jump[5];
#define MARK(jump) __builtin_setjmp(jump)
#define GO(jump) __builtin_longjmp(jump, 1)
#else
typedef jmp_buf Jump;
#define MARK(jump) _setjmp(jump)
#define GO(jump) _longjmp(jump, 1)
#endif

typedef void (*Kernel)(const uint64_t *buffers, const uint32_t *position);

static struct Fiber {
  Jump resume;
  enum State state;
  int line, turn;
  uint32_t position[3];  // the thread in its group, and the group's x and y
} fibers[MAX_THREADS], *current, *last_lane;

static char stacks[MAX_THREADS][STACK], signal_stack[65536];
static _Alignas(16) float exchanged[MAX_THREADS / SIMD][2][SIMD][4];
static Jump scheduler;
static sigjmp_buf faulted;
static Kernel kernel;
static const uint64_t *buffers;
static int created;

// Each lane of a SIMD-group hands over to the next, and the last to the scheduler.
__attribute__((noinline)) static void pause_at(enum State state, int line) {
  current->state = state, current->line = line;
  if (MARK(current->resume)) return;
  if (current == last_lane) GO(scheduler);
  current += current < last_lane ? 1 : -1;
  GO(current->resume);
}

__attribute__((noinline)) static void resume_lanes(struct Fiber *first, struct Fiber *last) {
  current = first, last_lane = last;
  if (!MARK(scheduler)) GO(first->resume);
}

static void fiber_main(void) {
  for (;;) {
    pause_at(DONE, 0);
    kernel(buffers, current->position);
  }
}

__attribute__((noinline)) static void create(int index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = STACK};
  makecontext(&context, fiber_main, 0);
  current = last_lane = fibers + index;
  if (!MARK(scheduler)) setcontext(&context);
}

long emulator_turns;  // Iterations of a kernel's main loop, which scripts/gpu_counts.py counts.
void emulator_count_turn(void) { emulator_turns++; }

void emulator_barrier(int line) { pause_at(AT_BARRIER, line); }
uint32_t emulator_lane(void) { return (current - fibers) % SIMD; }

void *emulator_exchange(float a, float b, float c, float d, int line) {
  float(*lanes)[4] = exchanged[(current - fibers) / SIMD][current->turn ^= 1];
  memcpy(lanes[emulator_lane()], (float[]){a, b, c, d}, sizeof *lanes);
  pause_at(AT_SIMD, line);
  return lanes;
}

static int in_step(const struct Fiber *first, int count) {
  for (int i = 1; i < count; i++)
    if (first[i].state != first->state || first[i].line != first->line) return 0;
  return 1;
}

static enum Outcome run_group(int threads, int reverse) {
  do {
    for (int i = 0; i < threads; i += SIMD) {
      struct Fiber *lanes = fibers + (reverse ? threads - SIMD - i : i);
      do {
        resume_lanes(lanes + (reverse ? SIMD - 1 : 0), lanes + (reverse ? 0 : SIMD - 1));
        if (!in_step(lanes, SIMD)) return DIVERGENT_SIMD;
      } while (lanes->state == AT_SIMD);
    }
    if (!in_step(fibers, threads)) return DIVERGENT_BARRIER;
  } while (fibers->state != DONE);
  return OK;
}

static enum Outcome run_grid(int groups_x, int groups_y, int threads, int reverse, char *shared, long shared_size) {
  for (; created < threads; created++) create(created);
  for (long i = 0, count = (long)groups_x * groups_y; i < count; i++) {
    long group = reverse ? count - 1 - i : i;
    for (int t = 0; t < threads; t++) {
      memcpy(fibers[t].position, (uint32_t[]){t, group % groups_x, group / groups_x}, sizeof fibers->position);
      fibers[t].turn = 0;
    }
    memset(shared, 0xff, shared_size);  // NaN
    enum Outcome outcome = run_group(threads, reverse);
    if (outcome != OK) return outcome;
  }
  return OK;
}

static void on_fault(int signal) { siglongjmp(faulted, signal); }

int emulator_run(Kernel function, const uint64_t *arguments, int groups_x, int groups_y, int threads, int reverse,
                 char *shared, long shared_size) {
  static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};  // the last two are the sanitizer's traps
  struct sigaction action = {.sa_handler = on_fault, .sa_flags = SA_ONSTACK}, before[4];
  stack_t stack = {.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, stack_before;
  kernel = function, buffers = arguments;
  sigaltstack(&stack, &stack_before);
  for (int i = 0; i < 4; i++) sigaction(signals[i], &action, &before[i]);
  volatile enum Outcome outcome = BAD_ACCESS;
  if (!sigsetjmp(faulted, 1)) outcome = run_grid(groups_x, groups_y, threads, reverse, shared, shared_size);
  for (int i = 0; i < 4; i++) sigaction(signals[i], &before[i], NULL);
  sigaltstack(&stack_before, NULL);
  if (outcome != OK) created = 0;  // some fibers are stuck within the kernel
  return outcome;
}
