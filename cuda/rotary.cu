// Rotary embeddings, with a norm over each head before them, and the gradients of both.
//
// A team of lanes in one warp shares a head, and a thread holds eight whole pairs of it, so a
// rotation needs no exchange. Features that do not turn are paired up after those that do. A team
// takes a run of heads at one position, for which it reads the tables once.
#include <numeric>

#include "common/divisor.cuh"
#include "common/group_sums.cuh"

namespace jaxops {
namespace {

using namespace rowwise;

constexpr int kThreads = 256;
constexpr dim3 kBlock(kWarp, kThreads / kWarp);
constexpr int kBackwardBlocks = 2;    // on a multiprocessor
constexpr int kFeatures = 2 * kPack;  // of a head, in one thread

// The heads in a run: 64 bytes of each array for a thread, unless its accesses are many.
template <class T, int kPiece>
constexpr int kRun = kPiece >= 4 ? sizeof(float) / sizeof(T) : 1;

struct Problem {
  const float *cos, *sin;  // (items, table_rows, pairs)
  Divisor table_rows;
  Divisor runs;       // at each position
  int64_t positions;  // in each item
  int heads, size, pairs;
  int team;        // its lanes
  int warp_teams;  // the teams in a warp, whose last lanes may belong to none
  bool interleaved;
  bool centred;  // layer norm, as against RMS norm
  float epsilon;
  float share;  // 1 / size

  __host__ __device__ int block_teams() const { return warp_teams * (kThreads / kWarp); }
  __host__ __device__ int64_t item_runs() const { return positions * runs.value; }
};

// A thread's part of a head, as memory holds it and for arithmetic.
template <class T>
struct Held {
  Words<T> low, high;
};

struct Features {
  Pack<float> low, high;

  template <class T>
  __device__ __forceinline__ static Features of(const Held<T>& held) {
    return {held.low.floats(), held.high.floats()};
  }
  __device__ __forceinline__ float& operator[](int i) {
    return (i < kPack ? low : high)[i % kPack];
  }
};

template <class Visit>
__device__ __forceinline__ void each_feature(Visit visit) {
#pragma unroll
  for (int i = 0; i < kFeatures; ++i) visit(i);
}

struct Angles {
  Pack<float> cos, sin;
};

// So many neighbouring elements, aligned to their size.
template <class T, int kCount>
using Piece = std::conditional_t<
    sizeof(T) * kCount == 2, uint16_t,
    std::conditional_t<
        sizeof(T) * kCount == 4, uint32_t,
        std::conditional_t<sizeof(T) * kCount == 8, uint2,
                           std::conditional_t<sizeof(T) * kCount == 16, uint4, Words<T>>>>>;

// Which features a thread holds. The team's threads take turns at kPiece pairs, a number that
// divides those that turn and those that do not. Such pairs are two pieces of memory.
template <int kPiece>
struct Lane {
  const Problem& problem;
  int index;                       // in the team
  int team;                        // in the block, or -1
  int starts[kFeatures / kPiece];  // each piece's first column, or -1 if the head has no such piece

  __device__ __forceinline__ explicit Lane(const Problem& problem) : problem(problem) {
    const int within = __fdividef(threadIdx.x + 0.5f, problem.team);
    index = threadIdx.x - within * problem.team;
    team = within < problem.warp_teams ? int(threadIdx.y) * problem.warp_teams + within : -1;
#pragma unroll
    for (int i = 0; i < kFeatures; i += kPiece) {
      const int second = i / kPack, number = pair(i), idle = (problem.size + 1) / 2 - problem.pairs;
      const int start = !turns(i)             ? number + problem.pairs + second * idle
                        : problem.interleaved ? 2 * number + second * kPiece
                                              : number + second * problem.pairs;
      // The shuffle changes nothing, but keeps the compiler from doing all this at every access.
      const bool exists = number < (problem.size + !second) / 2;
      starts[i / kPiece] = __shfl_sync(~0u, exists ? start : -1, threadIdx.x);
    }
  }

  // Of the first pair in the piece that holds feature `i`.
  __device__ __forceinline__ int pair(int i) const {
    return (i % kPack / kPiece * problem.team + index) * kPiece;
  }
  __device__ __forceinline__ bool turns(int i) const { return pair(i) < problem.pairs; }
  __device__ __forceinline__ bool has(int i) const {
    return starts[(kPiece > 1 ? i % kPack : i) / kPiece] >= 0;
  }
  __device__ __forceinline__ unsigned column(int i) const {
    return starts[i / kPiece] + i % kPiece;
  }

  // Eight elements, or zeros. `find(i, read)` may call `read` with the address of the piece at `i`.
  template <class T, class Find>
  __device__ __forceinline__ static Words<T> gather(Find find) {
    Piece<T, kPiece> pieces[kPack / kPiece]{};
#pragma unroll
    for (int i = 0; i < kPack; i += kPiece) {
      find(i, [&](const T* from) {
        pieces[i / kPiece] = *reinterpret_cast<const Piece<T, kPiece>*>(from);
      });
    }
    Words<T> words;
    memcpy(&words, pieces, sizeof words);
    return words;
  }

  // Missing features read as zero.
  template <class T>
  __device__ __forceinline__ Held<T> load(const T* head, bool exists) const {
    const auto half = [&](int first) {
      return gather<T>([&](int i, auto read) {
        if (exists && has(first + i)) read(head + column(first + i));
      });
    };
    return {half(0), half(kPack)};
  }

  template <class T>
  __device__ __forceinline__ void store(T* head, bool exists, const Features& values) const {
    const Pack<T> halves[] = {convert<T>(values.low), convert<T>(values.high)};
    Piece<T, kPiece> pieces[kFeatures / kPiece];
    memcpy(pieces, halves, sizeof halves);
#pragma unroll
    for (int i = 0; i < kFeatures; i += kPiece) {
      if (!exists || !has(i)) continue;
      if constexpr (kPiece == kPack) {
        store_global(head + column(i), halves[i / kPack]);
      } else {
        __stwb(reinterpret_cast<Piece<T, kPiece>*>(head + column(i)), pieces[i / kPiece]);
      }
    }
  }

  template <class T>
  __device__ __forceinline__ Features scale(const RowVector<T>& vector, int64_t item) const {
    const auto as = [&]<class Stored>(Stored) {
      return Features::of(load(static_cast<const Stored*>(vector.values) + item * vector.width, 1));
    };
    return std::is_same_v<T, float> || vector.is_float ? as(float{}) : as(T{});
  }

  __device__ __forceinline__ Angles angles(int64_t row) const {
    const auto values = [&](const float* table) {
      const auto find = [&](int i, auto read) {
        if (turns(i)) read(table + row * problem.pairs + pair(i));
      };
      return gather<float>(find).floats();
    };
    return {values(problem.cos), values(problem.sin)};
  }

  // `sign` is -1 to turn back.
  __device__ __forceinline__ void turn(Features& x, const Angles& angles, float sign) const {
    const auto apply = [&](int i, float& a, float& b) {
      if (!turns(i)) return;
      const float cos = angles.cos[i], sin = angles.sin[i] * sign, first = a * cos - b * sin;
      b = b * cos + a * sin, a = first;
    };
    if (kPiece > 1 && problem.interleaved) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const int within = 2 * (i % kPiece);  // the two pieces, end to end
        const int first = within / kPiece * kPack + i - i % kPiece + within % kPiece;
        apply(i, x[first], x[first + 1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i) apply(i, x.low[i], x.high[i]);
    }
  }

  // Turns the lanes' sums into means over their heads. All lanes of a warp must call it together.
  template <int kCount>
  __device__ __forceinline__ void average(float (&sums)[kCount]) const {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= problem.team) continue;
#pragma unroll
      for (float& sum : sums) {
        const float other = __shfl_down_sync(~0u, sum, distance);
        if (index + distance < problem.team) sum += other;
      }
    }
#pragma unroll
    for (float& sum : sums) sum = __shfl_sync(~0u, sum, threadIdx.x - index) * problem.share;
  }

  // Takes the head's mean from `x`, if the norm is a layer norm.
  __device__ __forceinline__ void centre(Features& x) const {
    if (!problem.centred) return;
    float mean[1] = {};
    each_feature([&](int i) { mean[0] += x[i]; });
    average(mean);
    each_feature([&](int i) { x[i] = has(i) ? x[i] - mean[0] : 0.0f; });
  }
};

// Where a run of heads lies. Past the item's end, or for a lane in no team, it has none.
struct Run {
  int64_t offset, table_row;
  int count;  // of heads, which may be more than belong to the run

  __device__ __forceinline__ Run(const Problem& problem, int64_t item, int64_t first, int team,
                                 int length) {
    const auto [position, run] = problem.runs.divide(first + max(team, 0));
    const int head = run * length;
    offset = ((item * problem.positions + position) * problem.heads + head) * problem.size;
    table_row = item * problem.table_rows.value + problem.table_rows.divide(position).remainder;
    count = team >= 0 && position < problem.positions ? problem.heads - head : 0;
  }
};

template <class T, int kPiece>
__global__ void __launch_bounds__(kThreads, 3)
    forward_kernel(const __grid_constant__ Problem problem, const T* x, RowVector<T> scale_vector,
                   T* y, float sign, unsigned blocks_per_item) {
  constexpr int kHeads = kRun<T, kPiece>;
  const Lane<kPiece> lane(problem);
  const int64_t item = blockIdx.x / blocks_per_item;
  const int64_t first = int64_t{blockIdx.x % blocks_per_item} * problem.block_teams();
  const Run run(problem, item, first, lane.team, kHeads);

  Held<T> held[kHeads];
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    held[h] = lane.load(x + run.offset + h * problem.size, h < run.count);
  }
  const Angles angles = lane.angles(run.table_row);
  Features scale = scale_vector ? lane.scale(scale_vector, item) : Features{};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    Features head = Features::of(held[h]);
    if (scale_vector) {
      lane.centre(head);
      float variance[1] = {};
      each_feature([&](int i) { variance[0] += head[i] * head[i]; });
      lane.average(variance);
      const float inverse_deviation = rsqrtf(variance[0] + problem.epsilon);
      each_feature([&](int i) { head[i] = head[i] * inverse_deviation * scale[i]; });
    }
    lane.turn(head, angles, sign);
    lane.store(y + run.offset + h * problem.size, h < run.count, head);
  }
}

template <class T>
struct Backward {
  const T *x, *dy;
  RowVector<T> scale;
  T* dx;
  float* partial;  // (items, groups, size), or null
};

// A block goes through every `groups`th set of runs, and sums the scale's gradient in registers.
template <class T, int kPiece>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    backward_kernel(const __grid_constant__ Problem problem, const Backward<T> op,
                    unsigned groups) {
  constexpr int kHeads = kRun<T, kPiece>;
  const Lane<kPiece> lane(problem);
  const int64_t item = blockIdx.x / groups;
  Features scale = lane.scale(op.scale, item), dscale{};

#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x % groups} * problem.block_teams();
       first < problem.item_runs(); first += int64_t{groups} * problem.block_teams()) {
    const Run run(problem, item, first, lane.team, kHeads);
    Held<T> x[kHeads], dy[kHeads];
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      x[h] = lane.load(op.x + run.offset + h * problem.size, h < run.count);
      dy[h] = lane.load(op.dy + run.offset + h * problem.size, h < run.count);
    }
    const Angles angles = lane.angles(run.table_row);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      Features head = Features::of(x[h]), d = Features::of(dy[h]);
      lane.centre(head);
      lane.turn(d, angles, -1.0f);
      // The variance, then the means of the normed head's gradient: times the head, and alone.
      float means[3] = {};
      each_feature([&](int i) {
        const float dunit = d[i] * scale[i];
        means[0] += head[i] * head[i], means[1] += dunit * head[i], means[2] += dunit;
      });
      lane.average(means);
      const float inverse_deviation = h < run.count ? rsqrtf(means[0] + problem.epsilon) : 0.0f;
      const float along = means[1] * inverse_deviation, mean = problem.centred ? means[2] : 0.0f;
      each_feature([&](int i) {
        const float unit = head[i] * inverse_deviation;
        dscale[i] += d[i] * unit;
        d[i] = (d[i] * scale[i] - mean - unit * along) * inverse_deviation;
      });
      lane.store(op.dx + run.offset + h * problem.size, h < run.count, d);
    }
  }

  if (!op.partial) return;
  __shared__ float sums[kThreads * kFeatures];
  each_feature([&](int i) {
    if (lane.team >= 0 && lane.has(i)) sums[lane.team * problem.size + lane.column(i)] = dscale[i];
  });
  __syncthreads();
  for (int column = threadIdx.y * kWarp + threadIdx.x; column < problem.size; column += kThreads) {
    float sum = 0.0f;
#pragma unroll 8
    for (int team = 0; team < problem.block_teams(); ++team)
      sum += sums[team * problem.size + column];
    op.partial[int64_t{blockIdx.x} * problem.size + column] = sum;
  }
}

template <class Body>
void with_type_and_piece(const Buffer& x, int piece, Body body) {
  with_float_type(x, [&]<class T>(T type) {
    if (piece == 8) return body(type, std::integral_constant<int, 8>{});
    if (piece == 4) return body(type, std::integral_constant<int, 4>{});
    if (piece == 2) return body(type, std::integral_constant<int, 2>{});
    body(type, std::integral_constant<int, 1>{});
  });
}

// Calls `launch(T{}, piece, problem, blocks)`, where so many blocks cover an item.
template <class Launch>
void with_problem(Call& call, const Buffer& x, Launch launch) {
  const Buffer cos = call.input("cos"), sin = call.input("sin");
  const int64_t heads = x.dim(-2), size = x.dim(-1), pairs = cos.dim(-1);
  require(x && cos && 2 * pairs <= size, "the tables must have from 1 to size / 2 columns");
  require(size <= kWarp * kFeatures && heads <= INT32_MAX,
          "a head may have 512 features, and a position under 2^31 heads");
  const int team = ceil_div(size, kFeatures);
  const int longest = size % 2 ? 1 : std::gcd(std::gcd(size / 2, pairs), kPack);
  with_type_and_piece(x, longest, [&]<class T>(T type, auto piece) {
    const Problem problem{data<float>(cos, cos.size),
                          data<float>(sin, cos.size),
                          Divisor::of(cos.size / pairs),
                          Divisor::of(ceil_div(heads, kRun<T, decltype(piece)::value>)),
                          x.size / (heads * size),
                          int(heads),
                          int(size),
                          int(pairs),
                          team,
                          kWarp / team,
                          bool(call.integer("interleaved")),
                          bool(call.integer("centred")),
                          call.real("epsilon"),
                          1.0f / size};
    launch(type, piece, problem, ceil_div(problem.item_runs(), problem.block_teams()));
  });
}

// With the attribute `reverse`, this is also the gradient of a rotation that has no norm.
void rotary(Call& call) {
  const Buffer x = call.input("x"), scale = call.input("scale"), y = call.output("y");
  const float sign = call.integer("reverse") ? -1.0f : 1.0f;
  with_problem(call, x, [&]<class T>(T, auto piece, Problem problem, int64_t blocks) {
    forward_kernel<T, piece><<<checked_grid(x.batch * blocks), kBlock, 0, call.stream()>>>(
        problem, data<T>(x, x.size), RowVector<T>::read(scale, problem.size), data<T>(y, x.size),
        sign, blocks);
  });
}

void rotary_backward(Call& call) {
  const Buffer x = call.input("x"), dy = call.input("dy"), scale = call.input("scale");
  const Buffer dx = call.output("dx"), dscale = call.output("dscale");
  const Buffer scratch = call.output("partial");
  require(scale && bool(dscale) == bool(scratch), "scale is needed, and partial with dscale");
  with_problem(call, x, [&]<class T>(T, auto piece, Problem problem, int64_t blocks) {
    const int wave = device_attribute(cudaDevAttrMultiProcessorCount) * kBackwardBlocks;
    const int64_t room = scratch ? scratch.dim(0) : blocks;
    const int groups = std::min({std::max<int64_t>(wave / x.batch, 1), blocks, room});
    const Backward<T> op{data<T>(x, x.size), data<T>(dy, x.size),
                         RowVector<T>::read(scale, problem.size), data<T>(dx, x.size),
                         optional_data<float>(scratch, room * problem.size)};
    backward_kernel<T, piece>
        <<<checked_grid(x.batch * groups), kBlock, 0, call.stream()>>>(problem, op, groups);
    const Gradients<1> gradients{{optional_data<float>(dscale, problem.size)}, bool(dscale)};
    sum_groups(call, op.partial, gradients, x.batch, groups, problem.size);
  });
}

JAXOPS_REGISTER(rotary);
JAXOPS_REGISTER(rotary_backward);

}  // namespace
}  // namespace jaxops
