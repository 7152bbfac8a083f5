#include "models/runtime/letter_case.h"

#include <algorithm>
#include <span>

namespace headwise::runtime {
namespace {

/// Every `step`th character from `first` to `last` moves by `shift`.
struct Run {
  char32_t first, last, step;
  int shift;
};

struct Expansion {
  char32_t character;
  std::array<char32_t, 3> folded;
};

#include "models/runtime/case_folding.inc"

constexpr Run basic_runs[] = {{'A', 'Z', 1, 32},     {0xc0, 0xd6, 1, 32},   {0xd8, 0xde, 1, 32},  {0x100, 0x12e, 2, 1},
                              {0x132, 0x136, 2, 1},  {0x139, 0x147, 2, 1},  {0x14a, 0x176, 2, 1}, {0x179, 0x17d, 2, 1},
                              {0x391, 0x3ab, 1, 32}, {0x400, 0x40f, 1, 80}, {0x410, 0x42f, 1, 32}};

char32_t shifted(char32_t character, std::span<const Run> table) {
  const auto run = std::ranges::lower_bound(table, character, {}, &Run::last);
  const bool moves = run != table.end() && character >= run->first && (character - run->first) % run->step == 0;
  return moves ? character + run->shift : character;
}

}  // namespace

std::array<char32_t, 3> folded(char32_t character, Folding folding) {
  if (folding == Folding::none) return {character};
  if (character < 0x80) return {character >= 'A' && character <= 'Z' ? character + 32 : character};
  if (folding == Folding::basic) return {shifted(character, basic_runs)};
  // Unicode's default leaves a second dot on it, and no Turkish word would match its lower case.
  if (character == U'İ') return {'i'};
  const auto* expansion = std::ranges::lower_bound(expansions, character, {}, &Expansion::character);
  if (expansion != std::end(expansions) && expansion->character == character) return expansion->folded;
  return {shifted(character, runs)};
}

}  // namespace headwise::runtime
