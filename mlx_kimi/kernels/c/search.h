// The VQ encoder's beam search, as kernels/search.py defines it. Each SIMD lane searches for a different vector.
// A "key" is a candidate packed into one integer: its squared error, with the low bits replaced by its path and entry.

enum { MAX_BEAM = 32, TAG = 256 * MAX_BEAM - 1, SEARCH_TASK = 1024, SEARCH_TILE = 4 };

typedef struct {
  const float *x, *books;
  long count, stages, beam;
  float *y;
  float terms[3][256][9];  // For each stage and entry: -2 times the entry's vector, and then its squared length.
} Search;

typedef struct {
  vf rest[8], length;  // The residual that the path leaves, and its squared length.
  vi entries;  // The chosen entries, one byte per stage.
} Path;

// Tries `count` paths, starting with path `number`, on a tile of entries, and keeps each entry's lowest key.
INLINE void try_paths(const int count, const Path *paths, int number, const float (*terms)[9], vi keys[SEARCH_TILE]) {
  vf errors[2][SEARCH_TILE];
  // Without this, the compiler broadcasts the whole tile to the stack ahead of the loop over paths.
  __asm__("" : "+r"(terms));
  UNROLL for (int e = 0; e < SEARCH_TILE; e++)
    UNROLL for (int p = 0; p < count; p++) errors[p][e] = paths[number + p].length + terms[e][8];
  UNROLL for (int d = 0; d < 8; d++)
    UNROLL for (int e = 0; e < SEARCH_TILE; e++)
      UNROLL for (int p = 0; p < count; p++) errors[p][e] += paths[number + p].rest[d] * terms[e][d];
  UNROLL for (int p = 0; p < count; p++)
    UNROLL for (int e = 0; e < SEARCH_TILE; e++)
      keys[e] = lane_min(keys[e], ((vi)errors[p][e] & ~TAG) | (number + p) << 8);
}

// Writes the `kept` lowest keys to `best`, in ascending order.
INLINE void best_keys(const Path *paths, long count, const float (*terms)[9], long kept, vi *best) {
  for (long k = 0; k < kept; k++) best[k] = (vi){0} + INT32_MAX;
  for (int first = 0; first < 256; first += SEARCH_TILE) {
    vi keys[SEARCH_TILE];
    UNROLL for (int e = 0; e < SEARCH_TILE; e++) keys[e] = (vi){0} + INT32_MAX;
    for (int p = 0; p + 1 < count; p += 2) try_paths(2, paths, p, terms + first, keys);
    if (count % 2) try_paths(1, paths, count - 1, terms + first, keys);
    UNROLL for (int e = 0; e < SEARCH_TILE; e++) keys[e] |= first + e;
    for (long k = 0; k < kept; k++) {
      vi held = best[k];
      UNROLL for (int e = 0; e < SEARCH_TILE; e++) {
        vi higher = lane_max(held, keys[e]);
        held = lane_min(held, keys[e]), keys[e] = higher;
      }
      best[k] = held;
    }
  }
}

static void search_task(const void *job, long index) {
  const Search *s = job;
  long end = MIN(s->count, (index + 1) * SEARCH_TASK);
  for (long first = index * SEARCH_TASK; first < end; first += LANES) {
    Path both[2][MAX_BEAM] ALIGNED, *paths = both[0], *next = both[1], *spare;
    vi best[MAX_BEAM] ALIGNED;
    for (int i = 0; i < LANES; i++)
      for (int d = 0; d < 8; d++) paths->rest[d][i] = s->x[8 * MIN(first + i, end - 1) + d];
    paths->entries = (vi){0};
    for (long stage = 0, count = 1; stage < s->stages; stage++, count = s->beam) {
      for (Path *path = paths; path < paths + count; path++) {
        path->length = (vf){0};
        UNROLL for (int d = 0; d < 8; d++) path->length += path->rest[d] * path->rest[d];
      }
      long kept = stage == s->stages - 1 ? 1 : s->beam;
      // The constant 1 gives a specialized copy that keeps the single path in registers.
      if (count == 1) best_keys(paths, 1, s->terms[stage], kept, best);
      else best_keys(paths, count, s->terms[stage], kept, best);
      for (long k = 0; k < kept; k++)
        for (int i = 0; i < LANES; i++) {
          const Path *from = paths + ((best[k][i] & TAG) >> 8);
          int entry = best[k][i] & 255;
          UNROLL for (int d = 0; d < 8; d++)
            next[k].rest[d][i] = from->rest[d][i] - s->books[(stage * 256 + entry) * 8 + d];
          next[k].entries[i] = from->entries[i] | entry << 8 * stage;
        }
      spare = paths, paths = next, next = spare;
    }
    for (int i = 0; i < MIN(LANES, end - first); i++)
      for (long stage = 0; stage < s->stages; stage++)
        s->y[(first + i) * s->stages + stage] = paths->entries[i] >> 8 * stage & 255;
  }
}

void EXPORT(search)(const float *x, const float *books, long count, long stages, long beam, float *y) {
  Search job = {.x = x, .books = books, .count = count, .stages = stages, .beam = beam, .y = y};
  for (long i = 0; i < stages * 256; i++)
    for (int d = 0; d < 8; d++) {
      float value = books[8 * i + d], *terms = job.terms[i / 256][i % 256];
      terms[d] = -2 * value, terms[8] += value * value;
    }
  parallel_for(CEIL_DIV(count, SEARCH_TASK), search_task, &job);
}
