// The thread pool behind parallel_for. The workers start at the first job, and the calling thread runs tasks too.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "common.h"

// An idle worker spins before it sleeps, because a token's jobs follow each other faster than a thread can wake.
enum { MAX_WORKERS = 63, SPIN_NANOSECONDS = 400000 };

static pthread_mutex_t one_job = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static pthread_t workers[MAX_WORKERS];
static int worker_count, started, avoided_cpu;
static cpu_set_t cpus;
static atomic_int stopping;

static void (*current_task)(const void *, long);
static const void *current_job;
static long current_count;
static atomic_long unclaimed, unfinished;

// Each thread's scratch memory, of which the last is the calling thread's. Pages that are never touched cost nothing.
static float scratches[MAX_WORKERS + 1][SCRATCH_FLOATS] ALIGNED;
static _Thread_local long thread_number = MAX_WORKERS;

float *scratch(void) { return scratches[thread_number]; }

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000L + time.tv_nsec;
}

// Claims and runs tasks until none is left. The job is read only after a claim, because it cannot end during one.
static void work(void) {
  long left = atomic_load(&unclaimed);
  while (left > 0) {
    if (!atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) continue;
    current_task(current_job, current_count - left);
    atomic_fetch_sub(&unfinished, 1);
    left = atomic_load(&unclaimed);
  }
}

static void *worker(void *number) {
  thread_number = (long)number;
  while (!stopping) {
    work();
    for (long start = now(); !unclaimed && now() - start < SPIN_NANOSECONDS;) sched_yield();
    if (unclaimed) continue;
    pthread_mutex_lock(&sleep_lock);
    while (!unclaimed && !stopping) pthread_cond_wait(&wake, &sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
  }
  return NULL;
}

static void wake_workers(void) {
  pthread_mutex_lock(&sleep_lock);
  pthread_cond_broadcast(&wake);
  pthread_mutex_unlock(&sleep_lock);
}

static void start_workers(void) {
  int wanted = sched_getaffinity(0, sizeof cpus, &cpus) ? 0 : MIN(CPU_COUNT(&cpus) - 1, MAX_WORKERS);
  sigset_t all, before;  // The workers block all signals, so that Python receives them.
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (worker_count < wanted && !pthread_create(&workers[worker_count], NULL, worker, (void *)(long)worker_count))
    worker_count++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  started = 1;
  avoided_cpu = -1;
}

// Keeps the workers off the caller's core. Some schedulers wake a worker there, and leave both running at half speed.
static void keep_workers_off(int cpu) {
  if (cpu == avoided_cpu || cpu < 0) return;
  cpu_set_t others = cpus;
  CPU_CLR(cpu, &others);
  for (int i = 0; i < worker_count; i++) pthread_setaffinity_np(workers[i], sizeof others, &others);
  avoided_cpu = cpu;
}

void parallel_for(long count, void (*task)(const void *, long), const void *job) {
  pthread_mutex_lock(&one_job);
  if (count == 1) {
    task(job, 0);
  } else {
    if (!started) start_workers();
    keep_workers_off(sched_getcpu());
    current_task = task, current_job = job, current_count = count;
    unfinished = count;
    unclaimed = count;
    wake_workers();
    work();
    while (unfinished) sched_yield();
  }
  pthread_mutex_unlock(&one_job);
}

void stop_workers(void) {
  pthread_mutex_lock(&one_job);
  stopping = 1;
  wake_workers();
  while (worker_count) pthread_join(workers[--worker_count], NULL);
  stopping = started = 0;
  pthread_mutex_unlock(&one_job);
}

// Resets the pool in a forked child, which has none of the workers but may have inherited their locks.
static void forget_workers(void) {
  one_job = sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
  unclaimed = worker_count = started = 0;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }
