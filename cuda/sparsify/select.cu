// Selects entries by magnitude, usually in one read of the input.
//
// A selection is a range of magnitudes and a quota: it takes every entry above the range, and the
// first `quota` entries within it. A threshold states the range. For the top k, a sample guesses
// it, and radix passes narrow it until it is exact. A wrong guess costs time and nothing else.
#include <cmath>

#include "sparsify/segment.cuh"

namespace jaxops::sparsify {
namespace {

constexpr int kSegmentsPerBlock = kThreads / kWarp;
constexpr int kMinBlocks = 4;  // on each multiprocessor, which holds a thread to 64 registers
constexpr int kSampleBits = 13;
constexpr int kSamples = 1 << kSampleBits;
// One pass may find the guess wrong. Then each digit takes one, and the exact range is counted.
constexpr int kMostPasses = 1 + kDigits + 1;

// The progress of one item's selection.
struct Search {
  Range range;
  uint32_t quota;
  uint32_t settled;
  uint32_t blocks_done;  // in the current pass
};

// The entries above a range and those within it, in one word so that one sum adds up both.
using Counts = unsigned long long;
__device__ Counts pack(uint32_t above, uint32_t inside) { return Counts(above) << 32 | inside; }
__device__ uint32_t above_of(Counts counts) { return counts >> 32; }
__device__ uint32_t inside_of(Counts counts) { return counts; }

// The sizes are those of one item. Each array holds every item.
template <class T>
struct Selection {
  int size, capacity, segment_size, room, segments, blocks;
  bool is_top_k;
  const T* x;
  T* values;
  int32_t *indices, *count;
  Search* searches;
  uint32_t* histograms;  // null where no range needs narrowing
  Counts* block_counts;  // after a pass: of all earlier blocks together
  Record* records;
  Entry<T>* shortlists;

  __device__ Segment<T> segment(int64_t item, int index) const {
    const int start = index * segment_size;
    return {x + item * size + start, min(segment_size, size - start),
            pinned(shortlists + (item * segments + index) * room), room};
  }
};

__global__ void start_from_bounds(Search* searches, const int32_t* bounds, int64_t items) {
  const int64_t item = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (item < items) searches[item] = {{min(uint32_t(bounds[item]), kNaN), kNaN}};
}

// One position in each of kSamples equal parts, scattered so that no stride in the data fits.
__device__ uint32_t sample_position(uint32_t sample, uint32_t size) {
  const uint32_t within_part = sample * 0x9e3779b1u >> 16;
  return uint64_t(sample << 16 | within_part) * size >> (kSampleBits + 16);
}

// Two blocks for each item: they set the range's ends to the sample's magnitudes of these ranks.
// An end whose rank lies outside the sample stays open. A small item is its own sample.
template <class T>
__global__ void __launch_bounds__(kThreads)
    start_from_sample(Selection<T> job, int low_rank, int high_rank) {
  __shared__ uint32_t histogram[kBins];
  const int64_t item = blockIdx.x;
  const bool is_high = blockIdx.y;
  const int rank = is_high ? high_rank : low_rank;

  Target target{{0, kNaN}, uint32_t(rank)};
  if (1 <= rank && rank <= kSamples) {
    const T* x = job.x + item * job.size;
    uint32_t magnitudes[kSamples / kThreads];
#pragma unroll
    for (int i = 0; i < kSamples / kThreads; ++i) {
      const int sample = i * kThreads + threadIdx.x;
      const int position = job.size > kSamples ? sample_position(sample, job.size) : sample;
      const uint32_t found = magnitude(x[min(position, job.size - 1)]);
      magnitudes[i] = position < job.size ? found : kNaN + 1;
    }
#pragma unroll 1
    for (int digit = 0; digit < kDigits; ++digit) {
      clear(histogram);
      __syncthreads();
#pragma unroll
      for (const uint32_t found : magnitudes) {
        if (target.range.holds(found)) atomicAdd(&histogram[target.range.bin_of(found)], 1);
      }
      __syncthreads();
      target = narrow(target, [&](int bin) { return histogram[bin]; });
    }
  }

  if (is_high && job.histograms) clear(job.histograms + item * kBins);
  if (threadIdx.x != 0) return;
  Search& search = job.searches[item];
  if (is_high) {
    search.range.high = target.range.high;
  } else {
    search.range.low = target.range.low;
    search.quota = search.settled = search.blocks_done = 0;
  }
}

// Replaces each block's counts by the sum of those before it, and returns the sum of all.
// Other blocks of this launch wrote them, so they are read from L2.
__device__ Counts accumulate(Counts* counts, int blocks) {
  constexpr int kOwned = 4;
  using Scan = cub::BlockScan<Counts, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  Counts total = 0;
  for (int start = 0; start < blocks; start += kOwned * kThreads) {
    const int first = start + threadIdx.x * kOwned;
    Counts own[kOwned], sum;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) own[i] = first + i < blocks ? __ldcg(counts + first + i) : 0;
    Scan(storage).ExclusiveSum(own, own, sum);
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      if (first + i < blocks) counts[first + i] = total + own[i];
    }
    total += sum;
    __syncthreads();
  }
  return total;
}

// The end of a pass, run by one block: settles the selection, or gives the next pass its range.
template <class T>
__device__ void decide(const Selection<T>& job, int64_t item, Range range) {
  const Counts total = accumulate(job.block_counts + item * job.blocks, job.blocks);
  const uint32_t above = above_of(total), reached = above + inside_of(total), k = job.capacity;
  uint32_t* histogram = job.histograms ? job.histograms + item * kBins : nullptr;

  Search next{};
  const bool no_choice = range.low == range.high || k == above || k == reached;
  if (!job.is_top_k || (above <= k && k <= reached && no_choice)) {
    next = {range, k - above, true};
  } else if (k < above) {
    next.range = {range.high + 1, kNaN};
  } else if (k > reached) {
    next.range = {0, range.low - 1};
  } else {
    next.range = narrow({range, k - above}, [&](int bin) { return __ldcg(histogram + bin); }).range;
  }
  if (histogram) clear(histogram);
  if (threadIdx.x == 0) {
    job.searches[item] = next;
    job.count[item] = job.is_top_k ? k : reached;
  }
}

// One pass: counts each segment's entries against the range, and makes the range's histogram.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks) tally(Selection<T> job, bool is_first) {
  __shared__ uint32_t histogram[kBins];
  __shared__ Counts segment_counts[kSegmentsPerBlock];
  const int64_t item = blockIdx.x / job.blocks;
  const int warp = warp_index();
  const int index = blockIdx.x % job.blocks * kSegmentsPerBlock + warp;
  Search& search = job.searches[item];
  const Range range = search.range;
  if (search.settled) return;

  const bool binning = job.histograms && range.low < range.high;
  if (binning) clear(histogram);
  __syncthreads();

  Record record{};
  if (index < job.segments) {
    const Segment<T> segment = job.segment(item, index);
    Record& stored = job.records[item * job.segments + index];
    if (!is_first) record = stored;
    if (is_first || record.floor > range.low) record = segment.list(range.low);
    uint32_t above = 0, inside = 0;
    segment.for_each(record, [&](Entry<T> entry, bool present) {
      const uint32_t found = magnitude(entry.value);
      above += present && found > range.high;
      inside += present && range.holds(found);
      if (binning && present && range.holds(found)) atomicAdd(&histogram[range.bin_of(found)], 1);
    });
    record.above = __reduce_add_sync(kAllLanes, above);
    record.inside = __reduce_add_sync(kAllLanes, inside);
    if (threadIdx.x % kWarp == 0) stored = record;
  }
  if (threadIdx.x % kWarp == 0) segment_counts[warp] = pack(record.above, record.inside);
  __syncthreads();

  if (binning) {
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
      if (histogram[bin]) atomicAdd(&job.histograms[item * kBins + bin], histogram[bin]);
    }
  }
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    Counts sum = 0;
    for (const Counts counts : segment_counts) sum += counts;
    job.block_counts[blockIdx.x] = sum;
    // The fences order this block's writes before its ticket, and the last block's reads after.
    __threadfence();
    is_last = atomicAdd(&search.blocks_done, 1) == job.blocks - 1;
    if (is_last) __threadfence();
  }
  if (__syncthreads_or(is_last)) decide(job, item, range);
}

// Writes the settled selection. The counts say where each segment's share of it starts.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks) emit(Selection<T> job) {
  const int64_t item = blockIdx.x / job.blocks;
  const int block = blockIdx.x % job.blocks;
  const int warp = warp_index(), lane = threadIdx.x % kWarp;
  const int index = block * kSegmentsPerBlock + warp;
  const Search search = job.searches[item];
  T* values = pinned(job.values + item * job.capacity);
  int32_t* indices = pinned(job.indices + item * job.capacity);

  if (index < job.segments) {
    const Record* records = job.records + item * job.segments + block * kSegmentsPerBlock;
    const Record record = records[warp], earlier = lane < warp ? records[lane] : Record{};
    const Counts before =
        job.block_counts[blockIdx.x] + pack(__reduce_add_sync(kAllLanes, earlier.above),
                                            __reduce_add_sync(kAllLanes, earlier.inside));
    const uint32_t spent = min(inside_of(before), search.quota);
    int next = above_of(before) + spent, quota = search.quota - spent;
    if (record.above || (record.inside && quota)) {
      job.segment(item, index).for_each(record, [&](Entry<T> entry, bool present) {
        const uint32_t found = magnitude(entry.value);
        const bool within = present && search.range.holds(found);
        const Vote inside(within);
        const bool taken =
            within ? inside.before_me() < quota : present && found > search.range.high;
        const Vote vote(taken);
        if (taken) {
          values[next + vote.before_me()] = entry.value;
          indices[next + vote.before_me()] = index * job.segment_size + entry.position;
        }
        next += vote.count();
        quota -= inside.count();
      });
    }
  }

  const int64_t unused = int64_t(job.count[item]) + block * kThreads + threadIdx.x;
  for (int64_t slot = unused; slot < job.capacity; slot += job.blocks * kThreads) {
    values[slot] = T{};
    indices[slot] = job.size;
  }
}

// Scratch arrives as words.
template <class Element>
Element* scratch(const Buffer& buffer, int64_t elements) {
  return reinterpret_cast<Element*>(data<uint32_t>(buffer, elements * sizeof(Element) / 4));
}

template <class T>
Selection<T> read_selection(Call& call, const Buffer& x, bool is_top_k) {
  const Buffer values = call.output("values");
  const int64_t segment_size = call.integer("segment_size"), room = call.integer("room");
  require(0 < x.size && x.size <= INT32_MAX, "x must have from 1 to 2^31 - 1 elements");
  require(values.size <= (is_top_k ? x.size : INT32_MAX), "values has too many elements");
  require(0 < room && room <= segment_size && segment_size <= 1 << 16,
          "room and segment_size must satisfy 0 < room <= segment_size <= 2^16");
  const int segments = ceil_div(x.size, segment_size);
  const int blocks = ceil_div(segments, kSegmentsPerBlock);
  require(x.batch * blocks <= INT32_MAX && blocks <= INT32_MAX / kThreads, "too many segments");
  const auto histograms = [&](const Buffer& buffer) {
    return is_top_k && x.size > kSamples ? scratch<uint32_t>(buffer, kBins) : nullptr;
  };
  return {
      .size = int(x.size),
      .capacity = int(values.size),
      .segment_size = int(segment_size),
      .room = int(room),
      .segments = segments,
      .blocks = blocks,
      .is_top_k = is_top_k,
      .x = data<T>(x, x.size),
      .values = data<T>(values, values.size),
      .indices = data<int32_t>(call.output("indices"), values.size),
      .count = data<int32_t>(call.output("count"), 1),
      .searches = scratch<Search>(call.output("search"), 1),
      .histograms = histograms(call.output("histogram")),
      .block_counts = scratch<Counts>(call.output("block_counts"), blocks),
      .records = scratch<Record>(call.output("records"), segments),
      .shortlists = scratch<Entry<T>>(call.output("shortlists"), segments * room),
  };
}

template <class T>
void tally_and_emit(Call& call, const Selection<T>& job, int64_t items, int passes) {
  // The host cannot know how many passes are needed. Those after the last return at once.
  for (int pass = 0; pass < passes; ++pass) {
    tally<<<items * job.blocks, kThreads, 0, call.stream()>>>(job, pass == 0);
  }
  emit<<<items * job.blocks, kThreads, 0, call.stream()>>>(job);
}

void sparsify_top_k(Call& call) {
  const Buffer x = call.input("x");
  with_float_type(x, [&]<class T>(T) {
    const auto job = read_selection<T>(call, x, true);
    int low_rank = job.capacity, high_rank = job.capacity;
    if (job.histograms) {
      // The number of samples among the top k is binomial. Four deviations miss it very rarely.
      const double share = double(job.capacity) / job.size, mean = share * kSamples;
      const double margin = 4 * std::sqrt(mean * (1 - share)) + 3;
      low_rank = std::ceil(mean + margin), high_rank = std::floor(mean - margin);
    }
    start_from_sample<<<dim3(x.batch, 2), kThreads, 0, call.stream()>>>(job, low_rank, high_rank);
    tally_and_emit(call, job, x.batch, job.histograms ? kMostPasses : 1);
  });
}

void sparsify_threshold(Call& call) {
  const Buffer x = call.input("x");
  const int32_t* bounds = data<int32_t>(call.input("bound"), 1);
  with_float_type(x, [&]<class T>(T) {
    const auto job = read_selection<T>(call, x, false);
    const int blocks = ceil_div(x.batch, kThreads);
    start_from_bounds<<<blocks, kThreads, 0, call.stream()>>>(job.searches, bounds, x.batch);
    tally_and_emit(call, job, x.batch, 1);
  });
}

JAXOPS_REGISTER(sparsify_top_k);
JAXOPS_REGISTER(sparsify_threshold);

}  // namespace
}  // namespace jaxops::sparsify
