// The passes that put the mask, the segments and the bias into the form of a `Survey`.
#include "attention/problem.cuh"

namespace jaxops::attention {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kCell = Survey::kCell;

unsigned checked_blocks(int64_t count) {
  require(count <= INT32_MAX, "a mask or bias has too many tiles for one launch");
  return count;
}

// The bits of the 16 keys from `key` on, of which `count` exist.
__device__ __forceinline__ uint32_t read_bits(const uint8_t* row, int64_t stride, int key,
                                              int count, bool aligned) {
  if (count <= 0) return 0;
  if (stride == 0) return __ldg(row) ? 0xFFFF : 0;
  uint32_t bits = 0;
  if (aligned) {
    const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(row + key));
    const uint32_t words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) bits |= __vsetne4(words[i], 0) * 0x10204080 >> 28 << 4 * i;
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) bits |= uint32_t{i < count && __ldg(row + key + i)} << i;
  }
  return bits;
}

// A block takes 128 queries by 128 keys, which are four cells.
template <bool kByKey>
__global__ void __launch_bounds__(kThreads) mask_kernel(const Broadcast mask, const Survey s) {
  __shared__ uint32_t bits[128][5];  // by query, then key; the fifth word spreads the banks
  __shared__ uint32_t kinds[kWarps];
  const unsigned down = (kByKey ? s.mask_columns : s.mask_rows) / 128;
  const unsigned across = (kByKey ? s.mask_rows : s.mask_columns) / 128;
  const int64_t plane = blockIdx.x / across / down;
  const int first_query = blockIdx.x / across % down * 128, first_key = blockIdx.x % across * 128;
  const int warp = threadIdx.x / 32, part = threadIdx.x % 8, key = first_key + 16 * part;
  const uint8_t* data = static_cast<uint8_t*>(mask.data) + plane * mask.queries * mask.keys;
  const bool aligned = (mask.keys | reinterpret_cast<uintptr_t>(mask.data)) % 16 == 0;

  uint32_t found[4], exists[4], kind = 0;  // `kind` has a byte for each cell
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int query = first_query + 32 * i + threadIdx.x / 8;
    int count = mask.keys == 1 ? 16 : min(max(mask.keys - key, 0), 16);
    if (mask.queries > 1 && query >= mask.queries) count = 0;
    found[i] =
        read_bits(data + query * mask.query_stride(), mask.key_stride(), key, count, aligned);
    exists[i] = (1u << count) - 1;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    reinterpret_cast<uint16_t*>(bits[32 * i + threadIdx.x / 8])[part] = found[i];
    const int cell = kByKey ? part / 4 * 2 + i / 2 : i / 2 * 2 + part / 4;
    kind |= ((found[i] ? Survey::kShows : 0) | (found[i] != exists[i] ? Survey::kHides : 0))
            << 8 * cell;
  }
  kind = __reduce_or_sync(~0u, kind);
  if (lane() == 0) kinds[warp] = kind;
  __syncthreads();

  const int row = kByKey ? first_key : first_query, column = kByKey ? first_query : first_key;
  if (threadIdx.x < 4) {
#pragma unroll
    for (int w = 0; w < kWarps; ++w) kind |= kinds[w];
    const int64_t cell_row = (plane * s.mask_rows + row) / kCell + threadIdx.x / 2;
    s.mask_cells[(cell_row * s.mask_columns + column) / kCell + threadIdx.x % 2] =
        kind >> 8 * threadIdx.x;
  }
  uint32_t* to = s.mask_bits + ((plane * s.mask_columns + column) / 128 * s.mask_rows + row) * 4;
#pragma unroll
  for (int round = 0; round < 2; ++round) {
    uint32_t word = 0;
    if constexpr (kByKey) {
      // The lanes take the queries of one word, and the warp transposes its 32 x 32 bits.
      const int keys = warp / 2, quarter = warp % 2 * 2 + round;
      word = bits[lane() / 2 * 8 + 2 * quarter + lane() % 2][keys];
#pragma unroll
      for (uint32_t width = 16, low = 0xFFFF; width > 0; width /= 2, low ^= low << width) {
        const uint32_t other = __shfl_xor_sync(~0u, word, width);
        word = lane() & width ? (word & ~low) | (other >> width & low)
                              : (word & low) | (other << width & ~low);
      }
      to[(32 * keys + lane()) * 4 + quarter] = word;
    } else {
      const int index = round * kThreads + threadIdx.x;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        // The product gathers two bits of each byte into the highest.
        word |= (bits[index / 4][w] >> index % 4 * 2 & 0x03030303) * 0x01041040 >> 24 << 8 * w;
      }
      to[index] = word;
    }
  }
}

// A warp takes one cell of the queries or, in the grid's second row, of the keys.
__global__ void __launch_bounds__(kThreads) segments_kernel(const __grid_constant__ Problem p) {
  const bool of_keys = blockIdx.y;
  const int length = of_keys ? p.key.length : p.query.length, cells = padded(length) / kCell;
  const int64_t cell = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (cell >= int64_t{p.batch} * cells) return;
  const int32_t* ids = (of_keys ? p.key_segments : p.query_segments) + cell / cells * length;
  const int position = cell % cells * kCell + lane();
  const int a = ids[min(position, length - 1)], b = ids[min(position + 32, length - 1)];
  const Survey::Ids found{__reduce_min_sync(~0u, min(a, b)), __reduce_max_sync(~0u, max(a, b)),
                          __reduce_or_sync(~0u, 1u << (a & 31) | 1u << (b & 31))};
  if (lane() == 0) (of_keys ? p.survey.key_ids : p.survey.query_ids)[cell] = found;
}

// A block takes 128 rows by 64 columns, and a warp 16 of the rows. Elements are only moved.
template <class Bits>
__global__ void __launch_bounds__(kThreads)
    bias_kernel(const Broadcast bias, const Survey s, const bool by_key) {
  constexpr int kCount = 16 / sizeof(Bits), kWidth = 2 * kCount;  // of a unit
  const unsigned down = ceil_div(s.bias_rows, 128), across = ceil_div(s.bias_columns, 64);
  const int64_t plane = blockIdx.x / across / down;
  const int row = blockIdx.x / across % down * 128 + threadIdx.x / 32 * 16;
  const int column = blockIdx.x % across * 64;
  if (row >= s.bias_rows) return;
  const int rows = by_key ? bias.keys : bias.queries, columns = by_key ? bias.queries : bias.keys;
  const int64_t row_stride = by_key ? bias.key_stride() : bias.query_stride();
  const int64_t column_stride = by_key ? bias.query_stride() : bias.key_stride();
  const Bits* data = static_cast<Bits*>(bias.data) + plane * bias.queries * bias.keys;

  // Beyond the array the last row or column repeats. Those scores are hidden.
  Bits values[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int r = row + lane_row() + i / 2 % 2 * 8, c = column + lane_column() + i / 4 * 8 + i % 2;
    values[i] = __ldg(data + min(r, rows - 1) * row_stride + min(c, columns - 1) * column_stride);
  }
  uint4* to = s.bias + ((plane * s.bias_rows + row) / 16 * s.bias_units + column / kWidth) * 32;
#pragma unroll
  for (int unit = 0; unit < 64 / kWidth; ++unit) {
    uint4 packed;
    memcpy(&packed, values + unit * kCount, sizeof packed);
    if (unit < s.bias_units) to[32 * unit + lane()] = packed;
  }
}

}  // namespace

void survey(const Problem& p, const Device& device, bool by_key) {
  const Survey& s = p.survey;
  if (p.mask.data) {
    const auto kernel = by_key ? mask_kernel<true> : mask_kernel<false>;
    const int64_t blocks = p.mask.planes * (s.mask_rows / 128) * (s.mask_columns / 128);
    kernel<<<checked_blocks(blocks), kThreads, 0, device.stream>>>(p.mask, s);
  }
  if (p.query_segments) {
    const int64_t cells = int64_t{p.batch} * padded(std::max(p.query.length, p.key.length)) / kCell;
    const dim3 grid(checked_blocks(ceil_div(cells, kWarps)), 2);
    segments_kernel<<<grid, kThreads, 0, device.stream>>>(p);
  }
  if (p.bias.data) {
    const auto kernel = p.bias.dtype == DType::kF32 ? bias_kernel<uint32_t> : bias_kernel<uint16_t>;
    const int64_t blocks =
        p.bias.planes * ceil_div(s.bias_rows, 128) * ceil_div(s.bias_columns, 64);
    kernel<<<checked_blocks(blocks), kThreads, 0, device.stream>>>(p.bias, s, by_key);
  }
}

}  // namespace jaxops::attention
