// The gradients of dropout, residual sum and norm, those of the parameters included, in one pass.
//
// A thread keeps to the same columns through many rows, and sums the parameters' gradients in
// registers. Those limit a block to 8192 columns, so a wider row is cut into slices. Each slice's
// block reads the whole row for its two means, and finds the other slices in the L2 cache.
#include "norm/norm.cuh"
#include "norm/staging.cuh"

namespace jaxops::norm {
namespace {

constexpr int kParameters = 3;    // scale, shift and bias
constexpr int kHeld = 2;          // the packs of a row that a thread owns
constexpr int kMaxThreads = 512;  // on a multiprocessor, at 128 registers each

// Block `g` of `groups` takes the rows whose number is `g` modulo `groups`.
struct Schedule {
  unsigned groups, slices;
  bool ahead;  // whether shared memory has room for the next row too
};

template <class T, class Sum>
struct Backward {
  Problem problem;
  const Sum* sum;
  const float *mean, *inverse_deviation;
  RowVector<T> scale;
  const T* dnormed;
  const Sum* dsum;          // may be null
  const float2* row_means;  // if not null, the two means of each row, already found
  T* dx;
  Sum* dresidual;  // may be null
  float* partial;  // (items, groups, kParameters, width)

  // Where the operands of one pack lie in a stage.
  static constexpr int kSumWord = 0, kDnormedWord = kWords<Sum>;
  static constexpr int kDsumWord = kDnormedWord + kWords<T>;
  __host__ __device__ int pack_words() const { return kDsumWord + (dsum ? kWords<Sum> : 0); }
};

// Calls `use(k, sum)` in some team, with the sum of `packs[k]` over the block's teams.
template <class Use>
__device__ __forceinline__ void sum_over_teams(const Stage& stage,
                                               const Pack<float> (&packs)[kHeld], Use use) {
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kHeld; ++k) stage.write(k * kWords<float>, Words<float>::of(packs[k]));
  __syncthreads();
#pragma unroll 1
  for (int k = threadIdx.y; k < kHeld; k += blockDim.y) {
    Pack<float> sum{};
#pragma unroll 4
    for (int team = 0; team < blockDim.y; ++team) {
      const Stage theirs{stage.first + (team - int(threadIdx.y)) * int(blockDim.x), stage.stride};
      const Pack<float> values = theirs.read<float>(k * kWords<float>);
      sum = make_pack([&](int i) { return sum[i] + values[i]; });
    }
    use(k, sum);
  }
}

template <bool kRegular, class T, class Sum>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_kernel(const __grid_constant__ Backward<T, Sum> op, const Schedule schedule) {
  extern __shared__ uint4 staged[];
  const Problem& problem = op.problem;
  const int slice = blockIdx.x % schedule.slices, threads = blockDim.x * blockDim.y;
  const int64_t item = blockIdx.x / schedule.slices / schedule.groups;
  const int64_t group = blockIdx.x / schedule.slices % schedule.groups;
  const int64_t step = int64_t{schedule.groups} * blockDim.y;
  const int words = op.pack_words();

  // All rows of a group are cut into packs alike.
  const Row first_row = problem.row<kRegular>(item, group);
  const auto sites = [&](int64_t number, int slice, auto visit) {
    const Row row{first_row.offset + (number - group) * problem.width,
                  number < problem.rows ? problem.width : 0, first_row.lead};
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      const int pack = (slice * kHeld + k) * blockDim.x + threadIdx.x;
      if (row.width && row.has(pack)) visit(row.site<kRegular>(pack), k);
    }
  };
  const auto stage_at = [&](int slot) {
    return Stage{staged + slot * kHeld * words * threads + threadIdx.y * blockDim.x + threadIdx.x,
                 threads};
  };
  const auto fetch = [&](int64_t number, int slot) {
    sites(number, slice, [&](auto site, int k) {
      stage_at(slot).fetch(k * words + op.kSumWord, site, op.sum);
      stage_at(slot).fetch(k * words + op.kDnormedWord, site, op.dnormed);
      if (op.dsum) stage_at(slot).fetch(k * words + op.kDsumWord, site, op.dsum);
    });
    commit_fetches();
  };
  const auto statistics = [&](int64_t number) {
    const int64_t index = item * problem.rows + min(number, problem.rows - 1);
    return float2{op.mean[index], op.inverse_deviation[index]};
  };

  int64_t number = group + threadIdx.y * schedule.groups;
  if (schedule.ahead) fetch(number, 0);
  float2 next = statistics(number);
  const ItemDropout<kRegular> dropout(problem.dropout, item);
  Pack<float> scale[kHeld], dscale[kHeld] = {}, dshift[kHeld] = {}, dbias[kHeld] = {};
  sites(group, slice, [&](auto site, int k) { scale[k] = parameter(op.scale, item, site, 1.0f); });
  const float share = 1.0f / problem.width;
  TeamReducer<float2> reduce;

  int slot = 0;
#pragma unroll 1
  for (int64_t left = problem.rows - group; left > 0; left -= step, number += step) {
    const float mean = next.x, inverse_deviation = next.y;
    const auto unit = [&](float sum) { return (sum - mean) * inverse_deviation; };
    const Stage stage = stage_at(slot);

    // The means of the gradient of `unit`, and of its product with `unit`.
    float2 means{};
    const auto add = [&](const Pack<float>& sum, const Pack<float>& dy, const Pack<float>& scale) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        means.x += dy[i] * scale[i], means.y += dy[i] * scale[i] * unit(sum[i]);
      }
    };
    // Loads return in order, so these go before the fetch, which waits for device memory.
#pragma unroll 1
    for (int i = 1; !op.row_means && i < schedule.slices; ++i) {
      const int other = i <= slice ? i - 1 : i;
      Words<Sum> sum[kHeld];
      Words<T> dy[kHeld];
      sites(number, other,
            [&](auto site, int k) { sum[k] = site.load(op.sum), dy[k] = site.load(op.dnormed); });
      sites(number, other, [&](auto site, int k) {
        add(sum[k].floats(), dy[k].floats(), parameter(op.scale, item, site, 1.0f));
      });
    }
    next = statistics(number + step);
    slot ^= schedule.ahead;
    fetch(schedule.ahead ? number + step : number, slot);
    schedule.ahead ? await_fetches<1>() : await_fetches<0>();
    if (first_row.lead && slice == 0 && threadIdx.x == 0 && number < problem.rows) {
      stage.drop_lead<Sum>(op.kSumWord, first_row.lead);
      stage.drop_lead<T>(op.kDnormedWord, first_row.lead);
      if (op.dsum) stage.drop_lead<Sum>(op.kDsumWord, first_row.lead);
    }
    sites(number, slice, [&](auto, int k) {
      add(stage.read<Sum>(k * words + op.kSumWord), stage.read<T>(k * words + op.kDnormedWord),
          scale[k]);
    });
    means = reduce(means, Add{});
    means = {means.x * share, means.y * share};
    if (op.row_means && number < problem.rows) means = op.row_means[item * problem.rows + number];
    if (!problem.centred) means.x = 0.0f;

    sites(number, slice, [&](auto site, int k) {
      const Pack<float> sum = stage.read<Sum>(k * words + op.kSumWord);
      const Pack<float> dy = stage.read<T>(k * words + op.kDnormedWord);
      Pack<float> dsum = op.dsum ? stage.read<Sum>(k * words + op.kDsumWord) : Pack<float>{};
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        dsum[i] += (dy[i] * scale[k][i] - means.x - unit(sum[i]) * means.y) * inverse_deviation;
        dscale[k][i] += dy[i] * unit(sum[i]), dshift[k][i] += dy[i];
      }
      if (op.dresidual) site.store(op.dresidual, dsum);
      const Pack<float> dx = problem.drop(dropout, item, site, dsum);
      site.store(op.dx, dx);
      dbias[k] = make_pack([&](int i) { return dbias[k][i] + dx[i]; });
    });
  }

  const auto store = [&](int parameter, const Pack<float>(&sums)[kHeld]) {
    const int64_t row = (item * schedule.groups + group) * kParameters + parameter;
    sum_over_teams(stage_at(0), sums, [&](int k, const Pack<float>& sum) {
      const int pack = (slice * kHeld + k) * blockDim.x + threadIdx.x;
      if (!first_row.has(pack)) return;
      // The sums are aligned only if every row is.
      const auto site = first_row.site<kRegular>(pack);
      Site<kRegular>{0, 0, row * problem.width + site.column, site.count}.store(op.partial, sum);
    });
  };
  store(0, dscale), store(1, dshift), store(2, dbias);
}

struct Gradients {
  float* of[kParameters];
};

constexpr int kGroupsAtOnce = 9;  // for each thread, so that a block takes a whole wave's at once

// Sums the groups' partial sums. A block takes 32 columns, and its warps share out the groups.
__global__ void __launch_bounds__(kWarp* kWarp)
    finish_kernel(const float* partial, const __grid_constant__ Gradients gradients, int groups,
                  int width) {
  const unsigned across = ceil_div(width, kWarp);
  const int64_t item = blockIdx.x / across;
  const int column = blockIdx.x % across * kWarp + threadIdx.x;
  const int64_t stride = int64_t{kParameters} * width;
  partial += item * groups * stride + int64_t{blockIdx.y} * width + min(column, width - 1);
  float sum = 0.0f;
#pragma unroll 1
  for (int first = threadIdx.y * kGroupsAtOnce; first < groups;
       first += blockDim.y * kGroupsAtOnce) {
    float values[kGroupsAtOnce];
#pragma unroll
    for (int i = 0; i < kGroupsAtOnce; ++i)
      values[i] = partial[min(first + i, groups - 1) * stride];
#pragma unroll
    for (int i = 0; i < kGroupsAtOnce; ++i) sum += first + i < groups ? values[i] : 0.0f;
  }
  __shared__ float sums[kWarp][kWarp];
  sums[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
#pragma unroll
  for (int warp = 1; warp < kWarp; ++warp)
    sum += warp < blockDim.y ? sums[warp][threadIdx.x] : 0.0f;
  gradients.of[blockIdx.y][item * width + column] = sum;
}

// Launches one wave of blocks for each item, and returns the number of groups.
template <bool kRegular, class T, class Sum>
int launch(const Call& call, const Backward<T, Sum>& op, int64_t batch, int64_t max_groups) {
  constexpr int kReservedBytes = 2048;  // the driver's and the reducer's shared memory
  constexpr int kMinTeam = 8;           // so that a block has few teams to sum over
  const Problem& problem = op.problem;
  const int slices = ceil_div(problem.packs, kHeld * kMaxThreads);
  const int team = std::max<int>(ceil_div(problem.packs, kHeld * slices), kMinTeam);
  // Larger blocks leave fewer partial sums, and smaller ones wait less at their barriers.
  const dim3 block = team_block(team, team >= 128 ? kMaxThreads : kMaxThreads / 2);
  const int threads = block.x * block.y, resident = kMaxThreads / threads;

  const int memory = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  const int stage_bytes = kHeld * op.pack_words() * threads * Stage::kWordBytes;
  const bool ahead = resident * (2 * stage_bytes + kReservedBytes) <= memory;

  const int64_t wave = device_attribute(cudaDevAttrMultiProcessorCount) * resident / slices;
  int64_t groups = std::min(wave, ceil_div(problem.rows, block.y));
  groups = std::min({std::max<int64_t>(groups, kPack), problem.rows, max_groups});
  // At any width, rows that are eight apart are cut into packs alike.
  if (problem.width % kPack && groups < problem.rows) groups -= groups % kPack;
  require(groups > 0, "the partial sums must have a group for each row, or at least eight");

  const auto kernel = backward_kernel<kRegular, T, Sum>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             memory - kReservedBytes));
  kernel<<<checked_grid(batch * groups * slices), block, (1 + ahead) * stage_bytes,
           call.stream()>>>(op, Schedule{unsigned(groups), unsigned(slices), ahead});
  return groups;
}

void dropout_add_norm_backward(Call& call) {
  const auto dropout = DropoutArgs::read(call);
  const Buffer sum = call.input("sum"), mean = call.input("mean");
  const Buffer inverse_deviation = call.input("inverse_deviation"), scale = call.input("scale");
  const Buffer dnormed = call.input("dnormed"), dsum = call.input("dsum");
  const Buffer row_means = call.input("row_means");
  const Buffer dx = call.output("dx"), dresidual = call.output("dresidual");
  const Problem problem = Problem::read(call, dropout, sum);
  const auto vector = [&](const char* name) {
    return data<float>(call.output(name), problem.width);
  };
  const Gradients gradients{{vector("dscale"), vector("dshift"), vector("dbias")}};
  const Buffer scratch = call.output("partial");
  float* const partial = data<float>(scratch, scratch.dim(0) * kParameters * problem.width);

  with_types(dx, sum, problem.regular(), [&]<class T, class Sum>(T, Sum, auto regular) {
    const Backward<T, Sum> op{
        problem,
        data<Sum>(sum, sum.size),
        data<float>(mean, problem.rows),
        data<float>(inverse_deviation, problem.rows),
        RowVector<T>::read(scale, problem.width),
        data<T>(dnormed, sum.size),
        optional_data<Sum>(dsum, sum.size),
        reinterpret_cast<float2*>(optional_data<float>(row_means, 2 * problem.rows)),
        data<T>(dx, sum.size),
        optional_data<Sum>(dresidual, sum.size),
        partial};
    const int groups = launch<regular>(call, op, sum.batch, scratch.dim(0));
    const dim3 grid(checked_grid(sum.batch * ceil_div(problem.width, kWarp)), kParameters);
    const dim3 block(kWarp, std::min<int>(ceil_div(groups, kGroupsAtOnce), kWarp));
    finish_kernel<<<grid, block, 0, call.stream()>>>(partial, gradients, groups, problem.width);
  });
}

JAXOPS_REGISTER(dropout_add_norm_backward);

}  // namespace
}  // namespace jaxops::norm
