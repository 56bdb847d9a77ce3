// How the tiles of a pass are dealt out to the blocks.
#pragma once

#include "attention/problem.cuh"

namespace jaxops::attention {

// One tile of queries in the forward pass, or of keys in the backward pass.
struct Work {
  int batch, head, start, split;
};

// Deals runs of consecutive tiles to the blocks in turn, so that neighbouring blocks share a head
// and its place in the L2 cache. A run alternates between the two ends of the sequence, which
// evens out the work under a causal mask.
struct Schedule {
  Divisor inner, tiles, run;  // `inner` counts the heads, or the batch entries if `by_head`
  int tile, total;
  bool owns_splits;
  bool by_head;  // batch entries that share a bias run together, and read it from the L2 cache
  bool rotates;  // under padding, so that no block keeps getting the first tile of a sequence

  // With `splits` above 0, each head is cut into that many runs.
  static Schedule make(const Problem& p, int heads, int length, int tile, int blocks, int splits) {
    const bool banded = p.left < p.query.length || p.right < p.key.length || p.window_moves() ||
                        (p.mask.queries > 1 && p.mask.keys > 1);
    int64_t tiles = ceil_div(length, tile);
    int run = banded && tiles * heads * p.batch > blocks ? 2 : 1;
    if (splits) run = ceil_div(tiles, splits), tiles = run * splits;
    require(tiles * heads * p.batch < INT32_MAX / 4, "there are too many tiles for one launch");
    const bool by_head = p.bias.head_planes && !p.bias.batch_planes;
    const bool ragged = p.query_lengths || p.key_lengths || p.mask.batch_planes;
    return {by_head ? p.batch : heads,    int(tiles), run,     tile,
            int(tiles * heads * p.batch), splits > 0, by_head, ragged};
  }

  int runs() const { return ceil_div(total, run); }

  __device__ int first() const { return blockIdx.x * run; }
  __device__ int after(int index) const {
    return run.rem(index + 1) ? index + 1 : index + 1 + (gridDim.x - 1) * run;
  }
  __device__ Work operator[](int index) const {
    const int sequence = tiles.div(index), place = tiles.rem(index);
    const int outer = inner.div(sequence), within = inner.rem(sequence);
    const int batch = by_head ? within : outer;
    const unsigned i = rotates ? tiles.rem(place + batch * min(int(run), 2)) : place;
    const int number = run == 1 ? i : i % 2 ? i / 2 : tiles - 1 - i / 2;
    return {batch, by_head ? outer : within, number * tile, owns_splits ? run.div(place) : 0};
  }
};

}  // namespace jaxops::attention
