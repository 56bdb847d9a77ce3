// Buffers whose names end in a number, such as "left0".
#pragma once

#include "common/call.h"

namespace jaxops {

inline Buffer input(Call& call, const char* stem, int number) {
  Buffer buffer = call.input((stem + std::to_string(number)).c_str());
  buffer.name = stem;
  return buffer;
}

inline Buffer output(Call& call, const char* stem, int number) {
  Buffer buffer = call.output((stem + std::to_string(number)).c_str());
  buffer.name = stem;
  return buffer;
}

}  // namespace jaxops
